"""A set of ranks that call collectives together."""

from __future__ import annotations

import operator
from typing import Any, NoReturn

from zmqdist.base.units import Timeout
from zmqdist.host import folder
from zmqdist.host.lifetime import Closer, Stage
from zmqdist.process_group.bootstrap import JobContext, bootstrap
from zmqdist.process_group.options import Options, settle
from zmqdist.rendezvous.init_method import RendezvousParams, check_rank
from zmqdist.store.foreign import adapt


class ProcessGroup:
    """Usually made by `init_process_group` or `new_group`, but any store will do::

        group = dist.ProcessGroup(dist.FileStore("/tmp/job"), rank, size)
        dist.all_reduce(array, group=group)

    Such a group stands alone: its ranks are their own global ranks. The fourth argument may be a
    timeout or a `ProcessGroup.Options`.
    """

    def __init__(
        self,
        store: Any,
        rank: int,
        size: int,
        options: Any = None,
        *,
        timeout: Timeout | None = None,
        shm_threshold: int | str | None = None,
    ) -> None:
        if isinstance(options, Timeout | int):
            options, timeout = None, options
        params = RendezvousParams(adapt(store), operator.index(rank), operator.index(size))
        check_rank(params.rank, params.size)
        folder.sweep()
        settings = settle(options, timeout, shm_threshold)
        self._join(
            params, tuple(range(params.size)), "standalone", "group", settings, None, "zmqdist"
        )

    def rank(self) -> int:
        """This process's rank within the group."""
        return self._rank

    def size(self) -> int:
        return len(self._global_ranks)

    def name(self) -> str:
        """The backend's name, as in torch."""
        return self._backend

    def __repr__(self) -> str:
        return f"<ProcessGroup {self.group_name!r}, rank {self._rank} of {self.size()}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a ProcessGroup belongs to one process, and cannot be pickled or copied")

    @classmethod
    def _formed(cls, *arguments: Any) -> ProcessGroup:
        group = cls.__new__(cls)
        group._join(*arguments)
        return group

    def _join(
        self,
        params: RendezvousParams,
        global_ranks: tuple[int, ...],
        name: str,
        topic: str,
        options: Options,
        job: JobContext | None,
        backend: str,
    ) -> None:
        self.group_name = name
        self._rank, self._global_ranks = params.rank, global_ranks
        self._options, self._backend = options, backend
        self._job = job or JobContext(params.store)
        self._communicator = communicator = bootstrap(
            params, global_ranks, name, topic, options, self._job
        )
        self._engine = communicator.engine
        self._closer = Closer(self, Stage.GROUPS, communicator.close, communicator.disown)

    def _destroy(self) -> None:
        try:
            if not self._communicator.detector.failure:
                self._communicator.drain()
        finally:
            self._closer()

    Options = Options


class ProcessGroupGloo(ProcessGroup):
    """For scripts written for torch: the same group and the same options under gloo's names."""

    _Options = Options
