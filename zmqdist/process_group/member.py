"""What the other packages of zmqdist use of a process group."""

from __future__ import annotations

import itertools
import weakref
from typing import Any

from zmqdist.host.lifetime import Closer, Stage
from zmqdist.process_group.bootstrap import JobContext, bootstrap
from zmqdist.process_group.options import Options
from zmqdist.rendezvous.init_method import RendezvousParams
from zmqdist.store.base import Store

MEMBERS: weakref.WeakValueDictionary[str, Member] = weakref.WeakValueDictionary()
"""By their keys, for code that knows a group only by a name."""
_numbers = itertools.count()


class Member:
    """This process as a member of one group. Users see it only through a `ProcessGroup`.

    Making one forms the group, so it waits for the other members. `topic` names the rendezvous on
    the store, and `name` names the group in errors. A subgroup is given its parent's `job`.

    Attributes:
        rank: This process's rank within the group.
        global_ranks: Each member's rank in the default group, in group order.
        backend: The backend's name, as the user gave it.
        engine: Runs the group's collectives and messages.
        routes: Remembers how its object collectives go; see object_exchange.py.
        close: Leaves the group without waiting for pending collectives. It also runs at exit.
    """

    def __init__(
        self,
        params: RendezvousParams,
        global_ranks: tuple[int, ...],
        options: Options,
        *,
        name: str,
        topic: str,
        job: JobContext | None = None,
        backend: str = "zmqdist",
        key: str | None = None,
    ) -> None:
        self.rank, self.size, self.global_ranks = params.rank, params.size, global_ranks
        self.name, self.topic, self.options, self.backend = name, topic, options, backend
        self.routes: dict[object, Any] = {}
        self._hosted_by_rank_0, self._job_name = params.hosted_by_rank_0, params.job
        self.form(job or JobContext(params.store), params.store)
        self.key = key or str(next(_numbers))
        MEMBERS[self.key] = self

    def form(self, job: JobContext, store: Store) -> None:
        """Join the other members through the store. After `abort`, this may be done again."""
        params = RendezvousParams(
            store, self.rank, self.size, self._hosted_by_rank_0, self._job_name
        )
        self.job = job
        self.communicator = communicator = bootstrap(
            params, self.global_ranks, self.name, self.topic, self.options, job
        )
        self.engine = communicator.engine
        self.close = Closer(self, Stage.GROUPS, communicator.close, communicator.disown)

    def abort(self) -> None:
        """Leave the group as a failed rank does: at once, and named as the cause."""
        self.communicator.detector.give_up()
        self.close()

    def destroy(self) -> None:
        """Finish the pending work, and leave the group."""
        try:
            if not self.communicator.detector.failure:
                self.communicator.drain()
        finally:
            self.close()
