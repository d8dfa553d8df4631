"""torch's calls on Python objects, which fill lists. Those in values.py return their results."""

from __future__ import annotations

import functools
from typing import Any

from shm.core import PROC_NULL
from zmqdist.api.groups import Group, find_for
from zmqdist.errors import DistBackendError, MismatchError
from zmqdist.process_group import object_messages
from zmqdist.process_group.object_exchange import all_gather, exchange, route_from, route_to


def all_gather_object(object_list: list[Any], obj: Any, group: Group = None) -> None:
    """Fill a list with a copy of every rank's object, on every rank.

    This is torch's form of `all_gather_values`.

    Args:
        object_list: A list with an entry for each rank. Entry i is replaced by the object of group
            rank i.
        obj: Anything that can be pickled.
        group: The group to use; the default group if None.

    Raises:
        DistBackendError: A rank could not pickle its object. Every rank raises this.
        PeerFailedError: A rank of the group has died or left.
        DistTimeoutError: A rank did not make the call in time.
    """
    if member := find_for("all_gather_object", group):
        _check_list(object_list, "object_list", member.size)
        object_list[: member.size] = all_gather(member, "all_gather_object", obj)


def broadcast_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Group = None,
    device: object = None,
    group_src: int | None = None,
) -> None:
    """Replace the entries of every rank's list with copies of those of rank `src`.

    This is torch's form of `broadcast_value`.

    Args:
        object_list: A list of the same length on every rank.
        src: The global rank that has the objects; 0 unless given.
        group: The group to use; the default group if None.
        device: Ignored; accepted for programs written for torch.
        group_src: The same rank counted within the group. Give it in place of `src`.

    Raises:
        MismatchError: The lists differ in length.
        DistBackendError: A rank could not pickle its object. Every rank raises this.
        PeerFailedError: A rank of the group has died or left.
        DistTimeoutError: A rank did not make the call in time.
    """
    if not (member := find_for("broadcast_object_list", group)):
        return
    values = object_list
    if type(values) is not list:
        _check_list(values, "object_list", 0)
        values = [*values]
    route = route_from(member, (_broadcast_of(len(values)), src, group_src), False, False)
    if received := exchange(member, route, values):
        object_list[:] = received[0]


@functools.lru_cache(maxsize=64)
def _broadcast_of(length: int) -> str:
    return f"broadcast_object_list({length} objects, src={{}})"


def gather_object(
    obj: Any,
    object_gather_list: list[Any] | None = None,
    dst: int | None = None,
    group: Group = None,
    group_dst: int | None = None,
) -> None:
    """Fill a list on rank `dst` with a copy of every rank's object.

    Args:
        obj: Anything that can be pickled.
        object_gather_list: On `dst`, a list with an entry for each rank. It is ignored on the
            others.
        dst: The global rank that gets the objects; 0 unless given.
        group: The group to use; the default group if None.
        group_dst: The same rank counted within the group. Give it in place of `dst`.

    Raises:
        DistBackendError: A rank could not pickle its object. Every rank raises this.
        PeerFailedError: A rank of the group has died or left.
        DistTimeoutError: A rank did not make the call in time.
    """
    if not (member := find_for("gather_object", group)):
        return
    route = route_to(member, ("gather_object(dst={})", dst, group_dst))
    if route.receives:
        _check_list(object_gather_list, "object_gather_list", member.size)
    received = exchange(member, route, obj)
    if received and object_gather_list:
        object_gather_list[: member.size] = received


def scatter_object_list(
    scatter_object_output_list: list[Any],
    scatter_object_input_list: list[Any] | None = None,
    src: int | None = None,
    group: Group = None,
    group_src: int | None = None,
) -> None:
    """Give each rank a copy of one of the objects of rank `src`.

    Args:
        scatter_object_output_list: A list whose first entry is replaced by this rank's object.
        scatter_object_input_list: On `src`, one object for each rank, in group order.
        src: The global rank that has the objects; 0 unless given.
        group: The group to use; the default group if None.
        group_src: The same rank counted within the group. Give it in place of `src`.

    Raises:
        DistBackendError: A rank could not pickle its object. Every rank raises this.
        PeerFailedError: A rank of the group has died or left.
        DistTimeoutError: A rank did not make the call in time.
    """
    if not (member := find_for("scatter_object_list", group)):
        return
    _check_list(scatter_object_output_list, "scatter_object_output_list", 1)
    route = route_from(member, ("scatter_object_list(src={})", src, group_src), True)
    outgoing = [*(scatter_object_input_list or ())] if route.sender == member.rank else None
    if outgoing is not None and len(outgoing) != member.size:
        raise ValueError(
            f"scatter_object_input_list has {len(outgoing)} entries for {member.size} ranks"
        )
    scatter_object_output_list[0] = exchange(member, route, outgoing)[0]


def send_object_list(
    object_list: list[Any],
    dst: int | None = None,
    group: Group = None,
    device: object = None,
    group_dst: int | None = None,
    use_batch: bool = False,
) -> None:
    """Send a list of objects to one rank, which calls `recv_object_list`.

    Args:
        object_list: The objects, each of which can be pickled.
        dst: The receiver's global rank.
        group: The group to use; the default group if None.
        device: Ignored; accepted for programs written for torch.
        group_dst: The same rank counted within the group. Give it in place of `dst`.
        use_batch: Ignored; accepted for programs written for torch.

    Raises:
        DistBackendError: The objects could not be pickled. The receiver raises this too.
        PeerFailedError: The other rank has died or left.
        DistTimeoutError: The group's timeout passed.
    """
    if not (member := find_for("send_object_list", group)):
        return
    _check_list(object_list, "object_list", 0)
    error = None
    try:
        data = object_messages.encode(member.job.receiver, [*object_list])
    except Exception as cause:
        me = member.global_ranks[member.rank]
        error = DistBackendError(
            f"send_object_list: rank {me} could not pickle its objects ({cause!r})"
        )
        data = object_messages.encode(member.job.receiver, error)
        error.__cause__ = cause
    member.engine.send_object(data, dst, group_dst, ...)
    if error:
        raise error


def recv_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Group = None,
    device: object = None,
    group_src: int | None = None,
    use_batch: bool = False,
) -> int:
    """Wait for the objects that a rank sends with `send_object_list`.

    Args:
        object_list: A list as long as the sender's, whose entries are replaced.
        src: The sender's global rank; any rank if None.
        group: The group to use; the default group if None.
        device: Ignored; accepted for programs written for torch.
        group_src: The same rank counted within the group. Give it in place of `src`.
        use_batch: Ignored; accepted for programs written for torch.

    Returns:
        The sender's global rank, or -1 if this rank is not in the group.

    Raises:
        MismatchError: The sender's list has another length.
        PeerFailedError: The other rank has died or left.
        DistTimeoutError: The group's timeout passed.
    """
    if not (member := find_for("recv_object_list", group)):
        return -1
    _check_list(object_list, "object_list", 0)
    taken: list[Any] = []
    try:
        sender, received = member.engine.recv_object(src, group_src, ..., taken)
        received = object_messages.decode(received, taken)
    except BaseException:
        object_messages.put_back(member.engine, taken)
        raise
    if sender == PROC_NULL:
        return sender
    if isinstance(received, Exception):
        raise received
    if len(received) != len(object_list):
        raise MismatchError(
            f"recv_object_list: rank {sender} sent {len(received)} objects, "
            f"but the list has {len(object_list)} entries"
        )
    object_list[:] = received
    return sender


def _check_list(value: object, what: str, least: int) -> None:
    if isinstance(value, list):
        if len(value) >= least:
            return
    elif value is not None:
        raise TypeError(f"{what} must be a list, not {type(value).__name__}")
    raise ValueError(f"{what} must be a list of at least {least} entries, not {value!r}")
