# mypy: disable-error-code="no-any-return"
"""Collectives and messages on any picklable value, which return their results.

They use pickle, so the ranks must trust each other. Arrays and tensors inside a value travel apart
from its pickle, and only their own elements do.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, TypeVar

from shm.core import encode_plain
from zmqdist.api.combining import Combine, reduce_values
from zmqdist.api.groups import Group, default, find_for
from zmqdist.process_group import object_messages
from zmqdist.process_group.member import Member
from zmqdist.process_group.object_exchange import (
    all_gather,
    exchange,
    route_from,
    route_to,
    route_to_all,
)
from zmqdist.process_group.work import Work
from zmqdist.transports.reduce_op import ReduceOp, to_reduce_op

T = TypeVar("T")
_OUTSIDE: Any = None
"""What a rank outside the group gets. That comes with a warning, so the types leave it out."""


def all_gather_values(obj: T, group: Group = None) -> list[T]:
    """Give every rank a copy of every rank's object.

    Args:
        obj: Anything that can be pickled, closures included.
        group: The group to use; the default group if None.

    Returns:
        The objects in group order, or an empty list if this rank is not in the group.

    Raises:
        DistBackendError: A rank could not pickle its object. Every rank raises this.
        PeerFailedError: A rank of the group has died or left.
        DistTimeoutError: A rank did not make the call in time.

    Example:
        >>> dist.all_gather_values({"rank": dist.get_rank()})  # on two ranks
        [{'rank': 0}, {'rank': 1}]
    """
    member = find_for("all_gather_values", group)
    return [*all_gather(member, "all_gather_values", obj)] if member else []


def broadcast_value(obj: T | None, src: int = 0, group: Group = None) -> T:
    """Give every rank a copy of the object of rank `src`.

    Args:
        obj: On `src`, anything that can be pickled. It is ignored on the other ranks.
        src: The global rank that has the object.
        group: The group to use; the default group if None.

    Returns:
        A copy of the object, on `src` too. None if this rank is not in the group.

    Raises:
        DistBackendError: A rank could not pickle its object. Every rank raises this.
        PeerFailedError: A rank of the group has died or left.
        DistTimeoutError: A rank did not make the call in time.

    Example:
        >>> dist.broadcast_value({"rate": 0.1} if dist.get_rank() == 0 else None)
        {'rate': 0.1}
    """
    if not (member := find_for("broadcast_value", group)):
        return _OUTSIDE
    return exchange(member, route_from(member, ("broadcast_value(src={})", src, None)), obj)[0]


def all_reduce_value(
    value: T, op: ReduceOp | str | Combine = ReduceOp.SUM, group: Group = None
) -> T:
    """Combine a value from every rank, in rank order, and give every rank the result.

    A `ReduceOp` combines tuples, lists and dicts element by element, at any depth. It gives an
    array, a tensor or a pandas object the bits that `all_reduce` would. To join lists instead, pass
    `operator.add`.

    Args:
        value: A number, or anything else that can be pickled and that `op` can combine.
        op: A `ReduceOp`, or a function of two values. Every rank applies it.
        group: The group to use; the default group if None.

    Returns:
        The combined value, or None if this rank is not in the group.

    Raises:
        MismatchError: The ranks passed different operations, or values of different structure.
        DistBackendError: A rank could not pickle its object. Every rank raises this.
        PeerFailedError: A rank of the group has died or left.
        DistTimeoutError: A rank did not make the call in time.

    Example:
        >>> dist.all_reduce_value((1.5, {"rows": 10}))  # on two ranks
        (3.0, {'rows': 20})
        >>> dist.all_reduce_value({dist.get_rank()}, op=set.union)
        {0, 1}
    """
    if not (member := find_for("all_reduce_value", group)):
        return _OUTSIDE
    if not isinstance(op, ReduceOp):
        if callable(op):
            operation = f"all_reduce_value(op={getattr(op, '__name__', type(op).__name__)})"
            return functools.reduce(op, all_gather(member, operation, value))
        op = to_reduce_op(op)
    if op is _PREMUL_SUM:
        raise ValueError("all_reduce_value has no PREMUL_SUM; multiply the value, and use SUM")
    return reduce_values(op, all_gather(member, _OPERATIONS[op], value), member.global_ranks)


def gather_values(obj: T, dst: int = 0, group: Group = None) -> list[T] | None:
    """Give rank `dst` a copy of every rank's object.

    Args:
        obj: Anything that can be pickled.
        dst: The global rank that gets the objects.
        group: The group to use; the default group if None.

    Returns:
        On `dst`, the objects in group order. None on the other ranks.

    Raises:
        DistBackendError: A rank could not pickle its object. Every rank raises this.
        PeerFailedError: A rank of the group has died or left.
        DistTimeoutError: A rank did not make the call in time.

    Example:
        >>> names = dist.gather_values(f"rank {dist.get_rank()}")  # on two ranks
        >>> assert names == (["rank 0", "rank 1"] if dist.get_rank() == 0 else None)
    """
    if not (member := find_for("gather_values", group)):
        return None
    return (
        list(exchange(member, route_to(member, ("gather_values(dst={})", dst, None)), obj)) or None
    )


def scatter_values(objs: Iterable[T] | None, src: int = 0, group: Group = None) -> T:
    """Give each rank a copy of one of the objects of rank `src`.

    Args:
        objs: On `src`, one object for each rank, in group order. It is ignored on the others.
        src: The global rank that has the objects.
        group: The group to use; the default group if None.

    Returns:
        This rank's object, or None if it is not in the group.

    Raises:
        DistBackendError: A rank could not pickle its object. Every rank raises this.
        PeerFailedError: A rank of the group has died or left.
        DistTimeoutError: A rank did not make the call in time.

    Example:
        >>> mine = dist.scatter_values(["a", "b"] if dist.get_rank() == 0 else None)  # on two ranks
        >>> assert mine == "ab"[dist.get_rank()]
    """
    if not (member := find_for("scatter_values", group)):
        return _OUTSIDE
    route = route_from(member, ("scatter_values(src={})", src, None), True)
    if route.sender == member.rank:
        objs = _one_for_each_rank("scatter_values", objs, member)
    return exchange(member, route, objs)[0]


def all_to_all_values(objs: Iterable[T], group: Group = None) -> list[T]:
    """Send a different object to each rank, and receive one from each.

    Args:
        objs: One object for each rank, in group order.
        group: The group to use; the default group if None.

    Returns:
        What each rank had for this one, in group order, or an empty list if this rank is not in the
        group.

    Raises:
        DistBackendError: A rank could not pickle its objects. Every rank raises this.
        PeerFailedError: A rank of the group has died or left.
        DistTimeoutError: A rank did not make the call in time.

    Example:
        >>> rank = dist.get_rank()
        >>> got = dist.all_to_all_values([f"{rank} to 0", f"{rank} to 1"])  # on two ranks
        >>> assert got == [f"0 to {rank}", f"1 to {rank}"]
    """
    if not (member := find_for("all_to_all_values", group)):
        return []
    route = route_to_all(member, "all_to_all_values", is_divided=True)
    return [*exchange(member, route, _one_for_each_rank("all_to_all_values", objs, member))]


def send_value(obj: Any, dst: int, group: Group = None, tag: int = 0) -> None:
    """Send a copy of an object to one rank, which calls `recv_value`.

    Args:
        obj: Anything that can be pickled.
        dst: The receiver's global rank.
        group: The group to use; the default group if None.
        tag: A number from 0 up. A message goes to a receive that has the same tag.

    Raises:
        Exception: Whatever pickling the object raised. Nothing has been sent.
        PeerFailedError: The other rank has died or left.
        DistTimeoutError: The group's timeout passed.

    Example:
        >>> dist.send_value({"task": 1}, 1 - dist.get_rank())  # on two ranks
        >>> dist.recv_value()
        {'task': 1}
    """
    if member := find_for("send_value", group):
        member.engine.send_object(object_messages.encode(member.job.receiver, obj), dst, None, tag)


def recv_value(src: int | None = None, group: Group = None, tag: int | None = 0) -> Any:
    """Wait for an object that a rank sends with `send_value`.

    To learn who sent it, or with which tag, call `probe` first.

    Args:
        src: The sender's global rank; any rank if None.
        group: The group to use; the default group if None.
        tag: The message's tag; any tag if None.

    Returns:
        The object, or None if this rank is not in the group.

    Raises:
        MismatchError: The message was an array from `send`. It has been discarded.
        PeerFailedError: The other rank has died or left.
        DistTimeoutError: The group's timeout passed.
    """
    if not (member := (group is None and default.usable) or find_for("recv_value", group)):
        return None
    taken: list[Any] = []
    try:
        return object_messages.decode(member.engine.recv_object(src, None, tag, taken)[1], taken)
    except BaseException:
        object_messages.put_back(member.engine, taken)
        raise


def isend_value(obj: Any, dst: int, group: Group = None, tag: int = 0) -> Work:
    """Start to send a copy of an object to one rank, and return at once.

    The object is pickled now, so it may be changed as soon as this has returned.

    Args:
        obj: Anything that can be pickled.
        dst: The receiver's global rank.
        group: The group to use; the default group if None.
        tag: A number from 0 up. A message goes to a receive that has the same tag.

    Returns:
        A `Work`, whose `wait` raises what `send_value` would.
    """
    if not (member := (group is None and default.usable) or find_for("isend_value", group)):
        return _OUTSIDE
    data = encode_plain(obj) or object_messages.encode_whole(member.job.receiver, obj)
    return member.engine.isend_object(data, dst, None, tag)


def irecv_value(src: int | None = None, group: Group = None, tag: int | None = 0) -> Work:
    """Start to receive an object, and return at once.

    Args:
        src: The sender's global rank; any rank if None.
        group: The group to use; the default group if None.
        tag: The message's tag; any tag if None.

    Returns:
        A `Work`, whose `result` waits for the object and returns it.

    Example:
        >>> inbox = dist.irecv_value()
        >>> sent = dist.isend_value({"task": 1}, 1 - dist.get_rank())  # on two ranks
        >>> inbox.result(), sent.wait()
        ({'task': 1}, True)
    """
    if not (member := (group is None and default.usable) or find_for("irecv_value", group)):
        return _OUTSIDE
    return member.engine.irecv_object(src, None, tag)


def _one_for_each_rank(operation: str, objs: Any, member: Member) -> list[Any]:
    if type(objs) is not list:
        if not isinstance(objs, Iterable):
            rank = member.global_ranks[member.rank]
            raise TypeError(f"{operation}: rank {rank} must pass a list, not {objs!r}")
        objs = list(objs)
    if len(objs) != member.size:
        raise ValueError(f"{operation}: {len(objs)} objects for {member.size} ranks")
    listed: list[Any] = objs
    return listed


_PREMUL_SUM = ReduceOp.PREMUL_SUM
_OPERATIONS = {op: f"all_reduce_value(op={op.name})" for op in ReduceOp}
"""The names by which the ranks compare their calls."""
