"""The default group, and the functions that make, find and destroy groups."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any, NoReturn, cast

from shm._core import Engine
from zmqdist.base.units import Timeout
from zmqdist.process_group.group import ProcessGroup
from zmqdist.process_group.options import Options, settle
from zmqdist.process_group.work import Work
from zmqdist.rendezvous.init_method import RendezvousParams, resolve_init_method
from zmqdist.store.base import Store
from zmqdist.transports.tuning import TRANSPORTS

_BACKENDS = ("zmqdist", "gloo")


class _NoEngine:
    """Stands in for the engine where there is no group, so that a call need not test for that."""

    def __init__(self, group: int | None) -> None:
        self._group = group

    def __getattr__(self, operation: str) -> Callable[..., int | None]:
        if operation.startswith("_"):
            raise AttributeError(operation)
        find_for(operation, self._group, stacklevel=4)
        return lambda *arguments: -1 if operation == "recv" else None


class _World:
    __slots__ = ("engine", "group", "groups_made", "owns_store", "subgroups")

    def __init__(self) -> None:
        self.set(None, owns_store=False)

    def set(self, group: ProcessGroup | None, owns_store: bool) -> None:
        self.group, self.owns_store = group, owns_store
        self.engine = group._engine if group else cast("Engine[Work]", _NoEngine(None))
        self.subgroups: list[ProcessGroup] = []
        self.groups_made = 0


default = _World()
Group = ProcessGroup | int | None
"""A group, None for the default one, or `GroupMember.NON_GROUP_MEMBER`."""


class _WithWorld(type):
    @property
    def WORLD(cls) -> ProcessGroup | None:
        """The default group, or None before there is one."""
        return default.group


class group(metaclass=_WithWorld):
    """`group.WORLD` is the default group."""


class GroupMember(metaclass=_WithWorld):
    """`NON_GROUP_MEMBER` is what `new_group` returns to the ranks that are not in the group."""

    NON_GROUP_MEMBER = -100


def engine_of(group: ProcessGroup | int) -> Engine[Work]:
    if isinstance(group, ProcessGroup):
        return group._engine
    return cast("Engine[Work]", _NoEngine(group))


def find(group: Group) -> ProcessGroup | None:
    """None if this rank is not a member."""
    if group is None:
        return default.group or _not_initialized()
    if isinstance(group, ProcessGroup):
        return group
    if isinstance(group, int) and group == GroupMember.NON_GROUP_MEMBER:
        return None
    raise TypeError(f"group must be a zmqdist ProcessGroup, not {type(group).__name__}")


def find_for(operation: str, group: Group, stacklevel: int = 3) -> ProcessGroup | None:
    """The same, with torch's warning for a call that does nothing on a non-member."""
    found = default.group if group is None and default.group else find(group)
    if found is None:
        problem = f"{operation} does nothing on a rank that is not in the group"
        warnings.warn(problem, stacklevel=stacklevel)
    return found


def _member(group: Group) -> ProcessGroup:
    found = find(group)
    if found is None:
        raise ValueError("this rank is not in that group")
    return found


def default_store() -> Store:
    """Where the default group met, for other layers that need to meet."""
    return _member(None)._job.store


def _not_initialized() -> NoReturn:
    raise ValueError(
        "the default process group has not been initialized; call init_process_group()"
    )


def _backend(name: str | None, otherwise: str) -> str:
    if name is None:
        return otherwise
    backend = str(name).strip().lower().removeprefix("cpu:")
    if backend not in _BACKENDS:
        raise ValueError(
            f"backend must be 'zmqdist', 'gloo' or None, not {name!r}; zmqdist is CPU only"
        )
    return backend


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: Timeout | None = None,
    world_size: int = -1,
    rank: int = -1,
    store: Any = None,
    group_name: str = "",
    pg_options: Options | None = None,
    *,
    shm_threshold: int | str | None = None,
) -> None:
    """Form the default group. Every rank calls it; under `zmqdist run` it needs no arguments.

    `timeout` (30 minutes unless given) bounds every wait for another rank. Payloads below
    `shm_threshold` go through ZeroMQ instead of shared memory.
    """
    if default.group:
        raise ValueError("the default process group is already initialized; destroy it first")
    backend = _backend(backend, "zmqdist")
    options = settle(pg_options, timeout, shm_threshold)
    params = resolve_init_method(init_method, store, rank, world_size, options.seconds)
    members, topic = tuple(range(params.size)), f"init_process_group/{group_name}"
    try:
        world = ProcessGroup._formed(
            params, members, group_name or "world", topic, options, None, backend
        )
    except BaseException:
        if store is None:
            params.store._release()
        raise
    default.set(world, owns_store=store is None)


def destroy_process_group(group: Group = None) -> None:
    """Finish a group's pending work and leave it. The default group takes its subgroups along."""
    found = find(group)
    if found is None:
        return
    if found is not default.group:
        default.subgroups = [other for other in default.subgroups if other is not found]
        found._destroy()
        return
    subgroups, owns_store = default.subgroups, default.owns_store
    default.set(None, owns_store=False)
    for each in (*subgroups, found):
        each._destroy()
    if owns_store:
        found._job.store._release()


def new_group(
    ranks: Iterable[int] | None = None,
    timeout: Timeout | None = None,
    backend: str | None = None,
    pg_options: Options | None = None,
    use_local_synchronization: bool = False,
    group_desc: str | None = None,
    device_id: object = None,
    sort_ranks: bool = True,
) -> Any:
    """A group of these global ranks, or `GroupMember.NON_GROUP_MEMBER` on the others.

    Only the members wait for each other. The group inherits the default group's settings.
    """
    del use_local_synchronization, device_id  # always local, always the CPU
    world = _member(None)
    listed = world._global_ranks if ranks is None else ranks
    members = tuple(map(operator.index, islice(listed, world.size() + 1)))  # more cannot be right
    members = tuple(sorted(members)) if sort_ranks else members
    if len(set(members)) != len(members) or not set(members) <= set(world._global_ranks):
        raise ValueError(f"ranks must be distinct and below {world.size()}, not {list(members)}")
    backend = _backend(backend, world._backend)
    inherited = (
        world._options.threshold if getattr(pg_options, "shm_threshold", None) is None else None
    )
    options = settle(pg_options or world._options, timeout, inherited)
    default.groups_made += 1
    if world._rank not in members:
        return GroupMember.NON_GROUP_MEMBER

    world._communicator.raise_if_forked()
    job = world._job
    params = RendezvousParams(job.store, members.index(world._rank), len(members))
    topic = f"new_group/{job.token}/{','.join(map(str, members))}"
    name = group_desc or str(default.groups_made)
    subgroup = ProcessGroup._formed(params, members, name, topic, options, job, backend)
    default.subgroups.append(subgroup)
    return subgroup


def new_subgroups(
    group_size: int | None = None,
    group: Group = None,
    timeout: Timeout | None = None,
    backend: str | None = None,
    pg_options: Options | None = None,
    group_desc: str | None = None,
) -> tuple[Any, list[Any]]:
    """Split a group into runs of `group_size` ranks. Returns this rank's subgroup, and all."""
    members = _member(group)._global_ranks
    if group_size is None or group_size < 1 or len(members) % group_size:
        raise ValueError(f"group_size must divide the {len(members)} ranks, but is {group_size}")
    subgroups = [
        new_group(
            members[start : start + group_size], timeout, backend, pg_options, False, group_desc
        )
        for start in range(0, len(members), group_size)
    ]
    return next(each for each in subgroups if isinstance(each, ProcessGroup)), subgroups


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return default.group is not None


def get_rank(group: Group = None) -> int:
    """This process's rank in the group; -1 if it is not a member."""
    found = find(group)
    return found.rank() if found else -1


def get_world_size(group: Group = None) -> int:
    """The number of ranks in the group; -1 if this process is not a member."""
    found = find(group)
    return found.size() if found else -1


def get_backend(group: Group = None) -> str:
    """The name that the group was made with."""
    return _member(group).name()


def get_group_rank(group: Group, global_rank: int) -> int:
    members = _member(group)._global_ranks
    if global_rank not in members:
        raise ValueError(
            f"global rank {global_rank} is not in the group, which has {list(members)}"
        )
    return members.index(global_rank)


def get_global_rank(group: Group, group_rank: int) -> int:
    members = _member(group)._global_ranks
    if not 0 <= group_rank < len(members):
        raise ValueError(f"there is no group rank {group_rank} in a group of {len(members)}")
    return members[group_rank]


def get_process_group_ranks(group: Group = None) -> list[int]:
    """The members' global ranks, in group order."""
    return list(_member(group)._global_ranks)


def transport_stats(group: Group = None) -> dict[str, dict[str, int]]:
    """For each transport, this rank's collectives so far and the payload bytes they moved.

    A call counts the bytes that this rank put in or, if none, those that it got.
    """
    carried = zip(TRANSPORTS, _member(group)._communicator.carried(), strict=True)
    return {transport: {"calls": calls, "bytes": size} for transport, (calls, size) in carried}
