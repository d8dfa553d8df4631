"""Sends and receives between two ranks.

Messages with one source and tag arrive in order; different tags may be received in any order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, overload

import numpy as np

from shm import core, dtypes
from zmqdist.api.entries import passes_on
from zmqdist.api.groups import Group, engine_of, find_for
from zmqdist.base.arrays import usable_dtype
from zmqdist.base.units import Timeout, to_duration
from zmqdist.process_group.work import Work

PROC_NULL = core.PROC_NULL
"""A peer that does not exist, as at a stencil's edge. A message call with it returns at once."""


@passes_on("tensor", "dst", "group_dst", "tag")
def send(
    tensor: Any,
    dst: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_dst: int | None = None,
) -> None:
    """Send an array to one rank, which calls `recv` or `irecv`.

    The call returns once the array may be reused, which for a small one is at once. Ranks that all
    send before they receive do not deadlock, at any size that fits in memory.

    Args:
        tensor: The array or CPU tensor to send.
        dst: The receiver's global rank.
        group: The group to use; the default group if None.
        tag: A number from 0 up. A message goes to a receive that has the same tag.
        group_dst: The same rank counted within the group. Give it in place of `dst`.

    Raises:
        PeerFailedError: The other rank has died or left.
        DistTimeoutError: The group's timeout passed.

    Example:
        >>> array = np.full(2, dist.get_rank())
        >>> if dist.get_rank() == 0:
        ...     dist.send(array, dst=1)
        ... elif dist.get_rank() == 1:
        ...     sender = dist.recv(array, src=0)
        >>> array
        array([0, 0])
    """
    engine_of(group).send(tensor, dst, group_dst, tag)


@passes_on("tensor", "src", "group_src", "tag", writes="tensor")
def recv(
    tensor: Any,
    src: int | None = None,
    group: Group = None,
    tag: int | None = 0,
    group_src: int | None = None,
) -> int:
    """Wait for a message, and fill an array with it.

    Messages with the same source and tag arrive in the order in which they were sent.

    Args:
        tensor: A writable array or CPU tensor, of the message's dtype and size.
        src: The sender's global rank; any rank if None.
        group: The group to use; the default group if None.
        tag: The message's tag. With None, the oldest message is taken, whatever its tag.
        group_src: The same rank counted within the group. Give it in place of `src`.

    Returns:
        The sender's global rank, or -1 if this rank is not in the group.

    Raises:
        MismatchError: The message has another size or dtype. It has been discarded.
        PeerFailedError: The other rank has died or left.
        DistTimeoutError: The group's timeout passed.

    Example:
        >>> other, inbox = 1 - dist.get_rank(), np.empty(2)
        >>> dist.send(np.ones(2), other, tag=7)  # on two ranks
        >>> dist.recv(inbox, tag=7) == other
        True
    """
    return engine_of(group).recv(tensor, src, group_src, tag)


@passes_on("send_tensor", "dst", "recv_tensor", "src", "tag", writes="recv_tensor")
def sendrecv(
    send_tensor: Any,
    dst: int,
    recv_tensor: Any,
    src: int | None = None,
    group: Group = None,
    tag: int = 0,
) -> int:
    """Send one array and receive another, as neighbours in a stencil or a ring do.

    Args:
        send_tensor: The array or CPU tensor to send.
        dst: The receiver's global rank, or `PROC_NULL` to send nothing.
        recv_tensor: A writable array or CPU tensor to fill. It may be `send_tensor` itself.
        src: The sender's global rank, or `PROC_NULL` to receive nothing; any rank if None.
        group: The group to use; the default group if None.
        tag: A number from 0 up, for both messages.

    Returns:
        The sender's global rank, or -1 if this rank is not in the group.

    Raises:
        MismatchError: The message has another size or dtype. It has been discarded.
        PeerFailedError: One of the other two ranks has died or left.
        DistTimeoutError: The group's timeout passed.

    Example:
        >>> other, edge = 1 - dist.get_rank(), np.array([dist.get_rank()])
        >>> sender = dist.sendrecv(edge, other, edge, other)  # on two ranks
        >>> assert edge[0] == sender == other
    """
    return engine_of(group).sendrecv(send_tensor, dst, recv_tensor, src, tag)


@passes_on("tensor", "dst", "group_dst", "tag", writes=None)
def isend(
    tensor: Any,
    dst: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_dst: int | None = None,
) -> Work:
    """Start to send an array to one rank, and return at once.

    Do not change the array until the work has completed.

    Args:
        tensor: The array or CPU tensor to send.
        dst: The receiver's global rank.
        group: The group to use; the default group if None.
        tag: A number from 0 up. A message goes to a receive that has the same tag.
        group_dst: The same rank counted within the group. Give it in place of `dst`.

    Returns:
        A `Work`, whose `wait` raises what `send` would. None if this rank is not in the group.
    """
    return engine_of(group).isend(tensor, dst, group_dst, tag)


@passes_on("tensor", "src", "group_src", "tag", writes=None)
def irecv(
    tensor: Any,
    src: int | None = None,
    group: Group = None,
    tag: int | None = 0,
    group_src: int | None = None,
) -> Work:
    """Start to receive a message into an array, and return at once.

    Do not use the array until the work has completed.

    Args:
        tensor: A writable array or CPU tensor, of the message's dtype and size.
        src: The sender's global rank; any rank if None.
        group: The group to use; the default group if None.
        tag: The message's tag. With None, the oldest message is taken, whatever its tag.
        group_src: The same rank counted within the group. Give it in place of `src`.

    Returns:
        A `Work`, whose `wait` raises what `recv` would. None if this rank is not in the group.

    Example:
        >>> other, inbox = 1 - dist.get_rank(), np.empty(2)
        >>> works = [dist.irecv(inbox, other), dist.isend(np.ones(2), other)]  # on two ranks
        >>> [work.wait() for work in works]
        [True, True]
    """
    return engine_of(group).irecv(tensor, src, group_src, tag)


class P2POp:
    """Describes one send or receive for `batch_isend_irecv`.

    Args:
        op: `dist.isend` or `dist.irecv`.
        tensor: The array or CPU tensor to send, or to fill.
        peer: The other rank's global rank.
        group: The group to use; the default group if None.
        tag: A number from 0 up. A message goes to a receive that has the same tag.
        group_peer: The same rank counted within the group. Give it in place of `peer`.

    Raises:
        ValueError: `op` is neither of those two functions.
    """

    def __init__(
        self,
        op: Callable[..., Work],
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
    """Check several sends and receives, and then start them in order.

    Args:
        p2p_op_list: A list of `P2POp`.

    Returns:
        A `Work` for each operation.

    Raises:
        ValueError: An operation has a wrong argument. None has been started.

    Example:
        >>> other, inbox = 1 - dist.get_rank(), np.empty(2)
        >>> ops = [dist.P2POp(dist.isend, np.ones(2), other), dist.P2POp(dist.irecv, inbox, other)]
        >>> for work in dist.batch_isend_irecv(ops):  # on two ranks
        ...     _ = work.wait()
        >>> inbox
        array([1., 1.])
    """
    listed = isinstance(p2p_op_list, list | tuple)
    if not listed or not all(isinstance(each, P2POp) for each in p2p_op_list):
        raise ValueError("p2p_op_list must be a list of P2POp")
    checked = []
    for each in p2p_op_list:
        if member := find_for("batch_isend_irecv", each.group):
            engine, sends = member.engine, each.op is isend
            work = engine.prepare(sends, each.tensor, each.peer, each.group_peer, each.tag)
            checked.append((engine, work))
    return [engine.start(work) for engine, work in checked]


class Envelope(tuple[int, int]):
    """What `probe` has found. It unpacks as the sender's global rank and the tag.

    Attributes:
        size: The number of elements. An object from `send_value` counts as one.
    """

    source: int
    tag: int
    size: int
    _dtype: tuple[int, int]

    def __new__(cls, source: int, tag: int, length: int, code: int, item_size: int) -> Envelope:
        self = super().__new__(cls, (source, tag))
        self.source, self.tag, self._dtype = source, tag, (code, item_size)
        self.size = 1 if code == dtypes.PICKLED else length // max(item_size, 1)
        return self

    @property
    def dtype(self) -> np.dtype[Any]:
        """That of the array, or `object` for a message from `send_value`."""
        code, item_size = self._dtype
        if not code or code == dtypes.PICKLED:
            return np.dtype(object if code else np.uint8)
        if (found := dtypes.find(code, item_size)) is None:
            raise TypeError(
                f"the message's items have {item_size} bytes and a dtype that this rank has not "
                "used yet; make the array from `size` and the dtype that you expect"
            )
        return usable_dtype(found)

    @property
    def count(self) -> NoReturn:
        raise AttributeError("the number of elements in the message is `size`")

    def __repr__(self) -> str:
        return f"Envelope(source={self.source}, tag={self.tag}, size={self.size})"

    def __getnewargs__(self) -> Any:
        return *self, 0, *self._dtype


@overload
def probe(
    src: int | None = ..., group: Group = ..., tag: int | None = ..., *, timeout: None = ...
) -> Envelope: ...
@overload
def probe(
    src: int | None = ..., group: Group = ..., tag: int | None = ..., *, timeout: Timeout
) -> Envelope | None: ...
def probe(
    src: int | None = None,
    group: Group = None,
    tag: int | None = None,
    *,
    timeout: Timeout | None = None,
) -> Envelope | None:
    """Wait until a message has come, and say who sent it and what it holds.

    The message stays, for `recv` or `recv_value` to take.

    Args:
        src: The sender's global rank; any rank if None.
        group: The group to use; the default group if None.
        tag: The message's tag; any tag if None.
        timeout: Seconds or a `timedelta` after which to return None. With 0 the call only looks. If
            None, the group's timeout applies.

    Returns:
        An object with `source`, `tag`, `size` and `dtype`, or None if `timeout` has passed.

    Raises:
        PeerFailedError: The other rank has died or left.
        DistTimeoutError: The group's timeout passed.

    Example:
        >>> dist.send_value("hello", 1 - dist.get_rank(), tag=7)  # on two ranks
        >>> found = dist.probe()
        >>> found.tag, dist.recv_value(found.source, tag=found.tag)
        (7, 'hello')
    """
    if not (member := find_for("probe", group)):
        return None
    seconds = None if timeout is None else to_duration(timeout)
    found = member.engine.probe(src, None, tag, seconds)
    return Envelope(*found) if found else None
