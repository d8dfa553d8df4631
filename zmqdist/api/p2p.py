"""Sends and receives between two ranks.

Messages with one source and tag arrive in order; different tags may be received in any order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from zmqdist.api.groups import Group, default, engine_of, find_for
from zmqdist.process_group.work import Work


def send(
    tensor: Any,
    dst: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_dst: int | None = None,
) -> None:
    """Returns once the array may be reused, which for a small one is at once.

    Ranks that all send before they receive get through, at any size that fits in memory.
    """
    engine = default.engine if group is None else engine_of(group)
    engine.send(tensor, dst, group_dst, tag)


def recv(
    tensor: Any,
    src: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_src: int | None = None,
) -> int:
    """Fill the array from `src`, or from anybody, and return the sender's global rank.

    A message of another size or dtype is discarded, and raises `MismatchError`.
    """
    engine = default.engine if group is None else engine_of(group)
    return engine.recv(tensor, src, group_src, tag)


def isend(
    tensor: Any,
    dst: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_dst: int | None = None,
) -> Work | None:
    """Start a `send`. Leave the array alone until the work has completed."""
    engine = default.engine if group is None else engine_of(group)
    return engine.isend(tensor, dst, group_dst, tag)


def irecv(
    tensor: Any,
    src: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_src: int | None = None,
) -> Work | None:
    """Start a `recv`."""
    engine = default.engine if group is None else engine_of(group)
    return engine.irecv(tensor, src, group_src, tag)


class P2POp:
    """One `isend` or `irecv`, for `batch_isend_irecv`: `dist.P2POp(dist.isend, array, peer)`."""

    def __init__(
        self,
        op: Callable[..., Work | None],
        tensor: Any,
        peer: int | None = None,
        group: Group = None,
        tag: int = 0,
        group_peer: int | None = None,
    ) -> None:
        if op not in (isend, irecv):
            raise ValueError(f"op must be dist.isend or dist.irecv, not {op!r}")
        self.op, self.tensor, self.peer = op, tensor, peer
        self.group, self.tag, self.group_peer = group, tag, group_peer


def batch_isend_irecv(p2p_op_list: Sequence[P2POp]) -> list[Work]:
    """Check all the operations, then start them in order."""
    listed = isinstance(p2p_op_list, list | tuple)
    if not listed or not all(isinstance(each, P2POp) for each in p2p_op_list):
        raise ValueError("p2p_op_list must be a list of P2POp")
    checked = []
    for each in p2p_op_list:
        if found := find_for("batch_isend_irecv", each.group):
            engine, sends = found._engine, each.op is isend
            work = engine.prepare(sends, each.tensor, each.peer, each.group_peer, each.tag)
            checked.append((engine, work))
    return [engine.start(work) for engine, work in checked]
