"""Collectives and messages on any picklable value, which return their results.

They use pickle, so the ranks must trust each other. Arrays and tensors inside a value travel apart
from its pickle, and only their own elements do.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from zmqdist.api.groups import Group, default, find_for
from zmqdist.base.arrays import is_tensor
from zmqdist.process_group import checks, object_messages
from zmqdist.process_group.member import Member
from zmqdist.process_group.object_exchange import all_gather, broadcast, gather, scatter
from zmqdist.serialization.pickling import pack
from zmqdist.transports.reduce_op import ReduceOp, to_reduce_op

Combine = Callable[[Any, Any], Any]


def all_gather_values(obj: Any, group: Group = None) -> list[Any]:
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


def broadcast_value(obj: Any, src: int = 0, group: Group = None) -> Any:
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
        return None
    root, _ = find_root(member, "src", src, None)
    return broadcast(member, f"broadcast_value(src={src})", obj, root, keep_own=True)


def all_reduce_value(value: Any, op: ReduceOp | Combine = ReduceOp.SUM, group: Group = None) -> Any:
    """Combine a value from every rank, in rank order, and give every rank the result.

    Args:
        value: A number, or anything else that can be pickled and that `op` can combine.
        op: A `ReduceOp`, or a function of two values. Every rank applies it.
        group: The group to use; the default group if None.

    Returns:
        The combined value, or None if this rank is not in the group.

    Raises:
        MismatchError: The ranks passed different operations.
        DistBackendError: A rank could not pickle its object. Every rank raises this.
        PeerFailedError: A rank of the group has died or left.
        DistTimeoutError: A rank did not make the call in time.

    Example:
        >>> dist.all_reduce_value(1.5)  # on two ranks
        3.0
        >>> dist.all_reduce_value({dist.get_rank()}, op=set.union)
        {0, 1}
    """
    member = default.member if group is None else None
    if not (member or (member := find_for("all_reduce_value", group))):
        return None
    operation, combine = _REDUCTIONS[op] if type(op) is ReduceOp else _reduction(op)
    result = functools.reduce(combine, all_gather(member, operation, value))
    return result / member.size if operation is _AVERAGE else result


def gather_values(obj: Any, dst: int = 0, group: Group = None) -> list[Any] | None:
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
    root, is_root = find_root(member, "dst", dst, None)
    received = gather(member, "gather_values", obj, root)
    return received if is_root else None


def scatter_values(objs: Iterable[Any] | None, src: int = 0, group: Group = None) -> Any:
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
        return None
    root, is_root = find_root(member, "src", src, None)
    outgoing = []
    if is_root:
        if not isinstance(objs, Iterable):
            raise TypeError(f"scatter_values: rank {src} must pass a list, not {objs!r}")
        outgoing = list(objs)
        if len(outgoing) != member.size:
            raise ValueError(f"scatter_values: {len(outgoing)} objects for {member.size} ranks")
    return scatter(member, "scatter_values", outgoing, root)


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
        peer, tag = (
            checks.group_rank(member.global_ranks, "dst", dst, None),
            checks.tag("send", tag),
        )
        object_messages.send(member, pack(obj, member.job.same_program), peer, tag)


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
    if not (member := find_for("recv_value", group)):
        return None
    return object_messages.receive(member, *checks.pattern(member.global_ranks, src, tag))[1]


def find_root(
    member: Member, what: str, rank: int | None, group_rank: int | None
) -> tuple[int, bool]:
    """The root's group rank, and whether it is this rank."""
    ranks = member.global_ranks
    rank = 0 if rank is None and group_rank is None else rank
    if group_rank is None and type(rank) is int and rank in ranks:
        root = ranks.index(rank)
    else:
        root = checks.group_rank(ranks, what, rank, group_rank)
    return root, root == member.rank


def _extreme(name: str, beats: Combine) -> Combine:
    """The minimum or maximum of two values. As for arrays, a NaN wins."""

    def choose(first: Any, second: Any) -> Any:
        if is_tensor(first):
            return getattr(first, name)(second)
        if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
            return getattr(np, name)(first, second)
        return second if second != second or beats(second, first) else first

    return choose


_COMBINE: dict[ReduceOp, Combine] = {
    ReduceOp.SUM: operator.add,
    ReduceOp.AVG: operator.add,
    ReduceOp.PRODUCT: operator.mul,
    ReduceOp.MIN: _extreme("minimum", operator.lt),
    ReduceOp.MAX: _extreme("maximum", operator.gt),
    ReduceOp.BAND: operator.and_,
    ReduceOp.BOR: operator.or_,
    ReduceOp.BXOR: operator.xor,
}
_REDUCTIONS = {op: (f"all_reduce_value(op={op.name})", _COMBINE[op]) for op in ReduceOp}
_AVERAGE = _REDUCTIONS[ReduceOp.AVG][0]


def _reduction(op: Any) -> tuple[str, Combine]:
    """The name by which the ranks compare their calls, and the function that combines values."""
    if callable(op):
        return f"all_reduce_value(op={getattr(op, '__name__', type(op).__name__)})", op
    return _REDUCTIONS[to_reduce_op(op)]
