"""A set of ranks that call collectives together."""

from __future__ import annotations

import operator
from typing import Any, NoReturn

from zmqdist.base.units import Timeout
from zmqdist.host import folder
from zmqdist.process_group.member import Member
from zmqdist.process_group.options import Options, resolve_options
from zmqdist.rendezvous.init_method import RendezvousParams, check_rank
from zmqdist.store.foreign import adapt


class ProcessGroup:
    """A set of ranks that call collectives together.

    A group usually comes from `init_process_group` or `new_group`. Calling this class forms one
    that needs no default group. Every member calls it, and its ranks are their own global ranks.

    Args:
        store: A store that all the members share.
        rank: This process's rank, from 0.
        size: The number of ranks.
        options: A `ProcessGroup.Options`, or a timeout.
        timeout: Seconds or a `timedelta` that bound every wait for another rank.
        shm_threshold: Payloads below this size go through ZeroMQ instead of shared memory.

    Raises:
        PeerFailedError: A rank died before the group had formed.
        DistTimeoutError: A rank did not arrive in time.

    Example:
        >>> group = dist.ProcessGroup(dist.HashStore(), rank=0, size=1)
        >>> dist.all_gather_values("alone", group=group)
        ['alone']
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
        settings = resolve_options(options, timeout, shm_threshold)
        ranks = tuple(range(params.size))
        self._member = Member(params, ranks, settings, name="standalone", topic="group")
        self.group_name = self._member.name

    def rank(self) -> int:
        """Return this process's rank within the group."""
        return self._member.rank

    def size(self) -> int:
        """Return the number of ranks in the group."""
        return self._member.size

    def name(self) -> str:
        """Return the backend name that the group was formed with, as torch does."""
        return self._member.backend

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ProcessGroup) and self._member is other._member

    def __hash__(self) -> int:
        return id(self._member)

    def __repr__(self) -> str:
        return f"<ProcessGroup {self.group_name!r}, rank {self._member.rank} of {self.size()}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a ProcessGroup belongs to one process, and cannot be pickled or copied")

    Options = Options


class ProcessGroupGloo(ProcessGroup):
    """`ProcessGroup` under the name that torch gives gloo's groups, with the same arguments.

    `ProcessGroupGloo._Options()` has a writable `_timeout`, and a `_threads` that has no effect.
    """

    _Options = Options


def member_of(group: ProcessGroup) -> Member:
    return group._member


def public_group(member: Member) -> ProcessGroup:
    """The object that users get for a group that has been formed already."""
    group = ProcessGroup.__new__(ProcessGroup)
    group._member, group.group_name = member, member.name
    return group
