"""The default group, and the functions that form it, destroy groups, and ask about them."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, NoReturn, Protocol, cast

from shm.core import Engine
from zmqdist.api.backends import check_backend
from zmqdist.base.units import Timeout
from zmqdist.process_group.group import ProcessGroup, member_of, public_group
from zmqdist.process_group.member import MEMBERS, Member
from zmqdist.process_group.options import Options, resolve_options
from zmqdist.process_group.work import Work
from zmqdist.rendezvous.init_method import resolve_init_method
from zmqdist.store.base import Store
from zmqdist.transports.tuning import TRANSPORTS


class _NoEngine:
    """Stands in for the engine where there is no group, so that a call need not test for that."""

    def __init__(self, group: Group) -> None:
        self._group = group

    def __getattr__(self, operation: str) -> Callable[..., int | None]:
        if operation.startswith("_"):
            raise AttributeError(operation)
        find_for(operation, self._group, stacklevel=4)
        return lambda *arguments: -1 if operation in ("recv", "sendrecv") else None


class _World:
    """The default group, and what has been made from it."""

    __slots__ = (
        "engine",
        "group",
        "groups_made",
        "member",
        "owns_store",
        "subgroups",
        "torchs",
        "usable",
    )

    def __init__(self) -> None:
        self.torchs: Member | None = None
        self.set(None, owns_store=False)

    def set(self, member: Member | None, owns_store: bool) -> None:
        self.member, self.owns_store = member, owns_store
        self.group = public_group(member) if member else None
        self.subgroups: list[Member] = []
        self.groups_made = 0
        self.set_torchs(self.torchs)

    def set_torchs(self, member: Member | None) -> None:
        """torch's default group serves our calls while its backend is ours and we have none."""
        self.torchs, self.usable = member, self.member or member
        self.engine = self.usable.engine if self.usable else cast("Engine[Work]", _NoEngine(None))


default = _World()


class TorchGroup(Protocol):
    """A group of `torch.distributed`, whose backend must be ours."""

    @property
    def group_name(self) -> str: ...


Group = ProcessGroup | TorchGroup | int | None
"""A group, None for the default one, or `GroupMember.NON_GROUP_MEMBER`."""


class _WithWorld(type):
    @property
    def WORLD(cls) -> ProcessGroup | None:
        """The default group, or None before there is one."""
        return default.group


class group(metaclass=_WithWorld):
    """A namespace, as in torch: `group.WORLD` is the default group, or None before there is one."""


class GroupMember(metaclass=_WithWorld):
    """A namespace for two special groups, as in torch.

    Attributes:
        WORLD: The default group, or None before there is one.
        NON_GROUP_MEMBER: What `new_group` returns on the ranks that are not in the group.
    """

    NON_GROUP_MEMBER = -100


def engine_of(group: Group) -> Engine[Work]:
    if group is None:
        return default.engine
    member = None if isinstance(group, int) else find(group)
    return member.engine if member else cast("Engine[Work]", _NoEngine(group))


def find(group: Group) -> Member | None:
    """The group that a `group` argument names, or None if this rank is not a member."""
    if group is None:
        return default.usable or _not_initialized()
    if isinstance(group, ProcessGroup):
        return member_of(group)
    if isinstance(group, int) and group == GroupMember.NON_GROUP_MEMBER:
        return None
    if member := MEMBERS.get(f"torch {getattr(group, 'group_name', None)}"):
        return member
    raise TypeError(
        "group must be a zmqdist ProcessGroup, or one of torch's whose backend is zmqdist, "
        f"not {type(group).__name__}"
    )


def find_for(operation: str, group: Group, stacklevel: int = 3) -> Member | None:
    """As `find`, but warn as torch does if the call will do nothing on this rank."""
    if group is None and default.usable:
        return default.usable
    is_number = type(group) is int and group != GroupMember.NON_GROUP_MEMBER
    if is_number and operation.removeprefix("i").removesuffix("_value") in ("send", "recv"):
        raise TypeError(f"{operation}: group must be a ProcessGroup; did you mean tag={group}?")
    found = find(group)
    if found is None:
        problem = f"{operation} does nothing on a rank that is not in the group"
        warnings.warn(problem, stacklevel=stacklevel)
    return found


def require_member(group: Group) -> Member:
    found = find(group)
    if found is None:
        raise ValueError("this rank is not in that group")
    return found


def default_store() -> Store:
    """The store of the default group's rendezvous, which RPC uses for its own."""
    return require_member(None).job.store


def _not_initialized() -> NoReturn:
    raise ValueError(
        "the default process group has not been initialized; call init_process_group()"
    )


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: Timeout | None = None,
    world_size: int = -1,
    rank: int = -1,
    store: Any = None,
    group_name: str = "",
    pg_options: Options | None = None,
    device_id: object = None,
    *,
    shm_threshold: int | str | None = None,
) -> None:
    """Form the default group, which the collectives use unless they are given another.

    Every rank calls this once, and it returns when all have. Under `zmqdist run` or torchrun it
    needs no arguments.

    Args:
        backend: None, "zmqdist" or "gloo". All three mean the same.
        init_method: Where the ranks meet: "env://" (the default), "tcp://HOST:PORT", "ipc:///PATH"
            or "file:///PATH".
        timeout: Seconds or a `timedelta` that bound every wait for another rank; 30 minutes unless
            given.
        world_size: The number of ranks; from the URL or `WORLD_SIZE` unless given.
        rank: This process's rank; from the URL or `RANK` unless given.
        store: A store that all ranks share, in place of `init_method`.
        group_name: The group's name in errors.
        pg_options: A `ProcessGroup.Options`.
        device_id: None or the CPU; accepted for programs written for torch.
        shm_threshold: A size such as 65536 or "64 KiB". Smaller payloads go through ZeroMQ instead
            of shared memory.

    Raises:
        ValueError: There is a default group already, or an argument or variable is wrong.
        DistBackendError: The ranks disagree on their number or settings.
        PeerFailedError: A rank died before the group had formed.
        DistTimeoutError: A rank did not arrive in time.

    Example:
        >>> dist.init_process_group(timeout=60)
        >>> dist.get_world_size()  # under `zmqdist run -n 2`
        2
        >>> dist.destroy_process_group()
    """
    if default.group:
        raise ValueError("the default process group is already initialized; destroy it first")
    if device_id is not None and str(device_id).strip().lower().partition(":")[0] != "cpu":
        raise ValueError(f"device_id is {device_id!r}, but zmqdist is CPU only")
    backend = check_backend(backend, "zmqdist")
    options = resolve_options(pg_options, timeout, shm_threshold)
    params = resolve_init_method(init_method, store, rank, world_size, options.seconds)
    members, topic = tuple(range(params.size)), f"init_process_group/{group_name}"
    try:
        world = Member(
            params, members, options, name=group_name or "world", topic=topic, backend=backend
        )
    except BaseException:
        if store is None:
            params.store._release()
        raise
    default.set(world, owns_store=store is None)


def destroy_process_group(group: Group = None) -> None:
    """Finish a group's pending work, and leave the group.

    A program need not call this before it ends. Destroying the default group destroys its subgroups
    too, after which `init_process_group` may be called again.

    Args:
        group: The group to leave; the default group if None.

    Raises:
        ValueError: There is no default group.
    """
    found = find(group)
    if found is None:
        return
    if found.key.startswith("torch "):
        raise ValueError("that group is torch's; call torch.distributed.destroy_process_group")
    if found is not default.member:
        default.subgroups = [other for other in default.subgroups if other is not found]
        found.destroy()
        return
    subgroups, owns_store = default.subgroups, default.owns_store
    default.set(None, owns_store=False)
    for each in (*subgroups, found):
        each.destroy()
    if owns_store:
        found.job.store._release()


def is_available() -> bool:
    """Return True. Programs written for torch ask this before they use `torch.distributed`."""
    return True


def is_initialized() -> bool:
    """Return whether `init_process_group` has formed a default group that still exists."""
    return default.group is not None


def get_rank(group: Group = None) -> int:
    """Find this process's rank, which counts from 0.

    Args:
        group: The group to use; the default group if None.

    Returns:
        The rank within the group, or -1 if this process is not a member.

    Raises:
        ValueError: There is no default group.

    Example:
        >>> 0 <= dist.get_rank() < dist.get_world_size()
        True
    """
    found = find(group)
    return found.rank if found else -1


def get_world_size(group: Group = None) -> int:
    """Find how many ranks a group has.

    Args:
        group: The group to use; the default group if None.

    Returns:
        The number of ranks, or -1 if this process is not a member.

    Raises:
        ValueError: There is no default group.
    """
    found = find(group)
    return found.size if found else -1


def get_backend(group: Group = None) -> str:
    """Find the backend name that a group was formed with.

    Args:
        group: The group to use; the default group if None.

    Returns:
        "zmqdist" or "gloo".

    Raises:
        ValueError: This rank is not in the group, or there is no default group.
    """
    return require_member(group).backend


def get_group_rank(group: Group, global_rank: int) -> int:
    """Translate a rank of the default group into a rank of another group.

    Args:
        group: The group to use; the default group if None.
        global_rank: A member's rank in the default group.

    Returns:
        That member's rank within `group`.

    Raises:
        ValueError: That rank, or this one, is not in the group.
    """
    members = require_member(group).global_ranks
    if global_rank not in members:
        raise ValueError(
            f"global rank {global_rank} is not in the group, which has {list(members)}"
        )
    return members.index(global_rank)


def get_global_rank(group: Group, group_rank: int) -> int:
    """Translate a rank of a group into a rank of the default group.

    Args:
        group: The group to use; the default group if None.
        group_rank: A member's rank within `group`.

    Returns:
        That member's rank in the default group.

    Raises:
        ValueError: The group has no such rank, or this rank is not in it.
    """
    members = require_member(group).global_ranks
    if not 0 <= group_rank < len(members):
        raise ValueError(f"there is no group rank {group_rank} in a group of {len(members)}")
    return members[group_rank]


def get_process_group_ranks(group: Group = None) -> list[int]:
    """List the members of a group.

    Args:
        group: The group to use; the default group if None.

    Returns:
        Their global ranks, in group order.

    Raises:
        ValueError: This rank is not in the group, or there is no default group.
    """
    return list(require_member(group).global_ranks)


def transport_stats(group: Group = None) -> dict[str, dict[str, int]]:
    """Count this rank's collectives so far, and their payloads, for each transport.

    A call counts the bytes that this rank put in or, if it put in none, those that it got.
    "direct" and "cma" count this rank's sends too.

    Args:
        group: The group to use; the default group if None.

    Returns:
        A dict with the keys "zmq", "mailbox", "segment", "direct" and "cma". Each value is a dict
        of "calls" and "bytes".

    Raises:
        ValueError: This rank is not in the group, or there is no default group.

    Example:
        >>> group = dist.new_group()
        >>> dist.all_reduce(np.zeros(4), group=group)
        >>> dist.transport_stats(group)["mailbox"]
        {'calls': 1, 'bytes': 32}
    """
    carried = zip(TRANSPORTS, require_member(group).communicator.carried(), strict=True)
    return {transport: {"calls": calls, "bytes": size} for transport, (calls, size) in carried}
