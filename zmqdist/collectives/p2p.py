"""Sends and receives between two ranks.

Messages with one source and tag arrive in order; different tags may be received in any order.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from zmqdist.collectives.call import global_rank
from zmqdist.collectives.group import ProcessGroup
from zmqdist.collectives.matching import Transfer
from zmqdist.collectives.work import Work
from zmqdist.collectives.world import Group, default, find_for, rings_of
from zmqdist.tensors import as_array


def send(
    tensor: Any,
    dst: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_dst: int | None = None,
) -> None:
    """Returns once the array may be reused, which for a small one is at once.

    Ranks that both send before they receive get through, for up to 16 MiB each way.
    """
    core = default.rings if group is None else rings_of(group)
    if group_dst is None and core.send(tensor, dst, tag):
        return
    if found := find_for("send", group):
        if global_rank(found, "dst", dst, group_dst) == found._names[found._rank]:
            raise ValueError("a rank cannot send to itself and wait; use isend")
        found._link.post.run(_outgoing(found, tensor, dst, tag, group_dst))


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
    core = default.rings if group is None else rings_of(group)
    if src is not None and group_src is None and core.recv(tensor, src, tag):
        return src
    if not (found := find_for("recv", group)):
        return -1
    transfer = _incoming(found, tensor, src, tag, group_src)
    found._link.post.run(transfer)
    assert transfer.peer is not None
    return found._names[transfer.peer]


def isend(
    tensor: Any,
    dst: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_dst: int | None = None,
) -> Work | None:
    """Start a `send`. Leave the array alone until the work has completed."""
    found = find_for("isend", group)
    return found._link.post.start(_outgoing(found, tensor, dst, tag, group_dst)) if found else None


def irecv(
    tensor: Any,
    src: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_src: int | None = None,
) -> Work | None:
    """Start a `recv`."""
    found = find_for("irecv", group)
    return found._link.post.start(_incoming(found, tensor, src, tag, group_src)) if found else None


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
            make = _outgoing if each.op is isend else _incoming
            checked.append((found, make(found, each.tensor, each.peer, each.tag, each.group_peer)))
    return [found._link.post.start(transfer) for found, transfer in checked]


def peer_of(group: ProcessGroup, what: str, rank: int | None, group_rank: int | None) -> int | None:
    """The group rank that the arguments name. A source may be left open."""
    group._link.watch.raise_if_forked()
    if what == "src" and rank is None and group_rank is None:
        return None
    return group._names.index(global_rank(group, what, rank, group_rank))


def _outgoing(
    group: ProcessGroup, tensor: Any, dst: int | None, tag: int, group_dst: int | None
) -> Transfer:
    peer, array = peer_of(group, "dst", dst, group_dst), as_array(tensor, "send: tensor")
    return Transfer("send", peer, _checked_tag(tag), array, [tensor])


def _incoming(
    group: ProcessGroup, tensor: Any, src: int | None, tag: int, group_src: int | None
) -> Transfer:
    peer = peer_of(group, "src", src, group_src)
    array = as_array(tensor, "recv: tensor", writable=True)
    return Transfer("recv", peer, _checked_tag(tag), array, [tensor])


def _checked_tag(tag: int) -> int:
    if not 0 <= operator.index(tag) < 2**63:
        raise ValueError(f"tag must be between 0 and 2**63 - 1, not {tag}")
    return operator.index(tag)
