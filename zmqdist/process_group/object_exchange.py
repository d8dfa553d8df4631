"""Moves pickled objects between the ranks of a group, whatever their sizes.

In one round each rank tells the others what it has: small objects themselves, the sizes of larger
ones, or that it has failed. Only if some are large do further rounds move each rank's manifest, and
then its arrays one by one.
"""

from __future__ import annotations

import functools
import marshal
import struct
from collections.abc import Callable, Sequence
from pickle import loads
from typing import Any

import numpy as np

from zmqdist.base.arrays import Array
from zmqdist.errors import DistBackendError
from zmqdist.process_group.member import Member
from zmqdist.serialization.manifest import read_manifest, to_parts
from zmqdist.serialization.pickling import Packed, pack, unpack

NOTHING: Any = object()
"""In place of an object: this rank sends none, or got none."""

# In the first round each rank sends a head. It is either a whole pickle stream, or starts with one
# of these bytes, as no stream does. The engine itself writes the last two; see csrc/python/plain.c.
_FAILED = b"F"  # pickling failed, and the error follows
_SIZES = b"S"  # the sizes of large objects follow
_STREAMS = b"M"  # a stream for each rank follows
_NONE = b"N"  # there is no object
_PLAIN = b"P"  # a plain value follows, in marshal's format
_SIZE = struct.Struct("<QI")  # the manifest's bytes, and the number of buffers
_EMPTY = np.empty(0, np.uint8)
_LONGEST_ERROR = 1000

_Received = bytes | Packed
"""A head that holds a whole object or none, or a pickle stream with its buffers."""


def broadcast(member: Member, operation: str, value: Any, root: int, keep_own: bool) -> Any:
    """The root's value. The root itself is sure to get a copy only with `keep_own`."""
    rest = functools.partial(_publish_rest, member, operation, (), keep_own, None)
    received = member.communicator.all_gather_plain(operation, value, root, rest)
    if type(received) is tuple:
        return received[0]
    if received is None:
        is_root = root == member.rank
        received = _publish(member, operation, value if is_root else NOTHING, keep_own)
        if is_root and not keep_own:
            return NOTHING
    return _unpack(received[root])


def all_gather(member: Member, operation: str, value: Any) -> Sequence[Any]:
    """Every rank's value."""
    rest = functools.partial(_publish_rest, member, operation, (), True, None)
    received = member.communicator.all_gather_plain(operation, value, None, rest)
    if type(received) is tuple:
        return received
    return [_unpack(each) for each in received or _publish(member, operation, value, True)]


def gather(member: Member, name: str, value: Any, root: int) -> list[Any]:
    """On the root, every rank's value. `name` is the public function's."""
    values = [value if rank == root else NOTHING for rank in range(member.size)]
    return _all_to_all(member, f"{name}(dst={member.global_ranks[root]})", values)


def scatter(member: Member, name: str, values: Sequence[Any], root: int) -> Any:
    """This rank's entry in the root's `values`. Those of the other ranks are ignored."""
    values = values if root == member.rank else [NOTHING] * member.size
    return _all_to_all(member, f"{name}(src={member.global_ranks[root]})", values)[root]


def _all_to_all(member: Member, operation: str, values: Sequence[Any]) -> list[Any]:
    """Send `values[i]` to rank i; return what each rank sent to this one."""
    parts: list[list[Array]] = []
    error = None
    try:
        same_program, limit = member.job.same_program, member.communicator.first_round_limit
        packed = [(_NONE, []) if v is NOTHING else pack(v, same_program) for v in values]
        small = all(s is _NONE or (not buffers and len(s) <= limit) for s, buffers in packed)
        head = _STREAMS + marshal.dumps([stream for stream, _ in packed]) if small else b""
        if not small or len(head) > member.communicator.sizes.mailbox:
            parts = [_parts(each) for each in packed]
            head = _SIZES + b"".join(map(_sizes, parts))
    except Exception as raised:
        head, error = _failure(raised), raised

    rest = functools.partial(_all_to_all_rest, member, operation, parts, error)
    received = member.communicator.all_gather_bytes(operation, head, head[:1] != _STREAMS, rest)
    return [
        _unpack(each if type(each) is tuple else _own_stream(member, each)) for each in received
    ]


def _publish(member: Member, operation: str, value: Any, keep_own: bool) -> list[_Received]:
    """Send `value` to every rank; return what each sent."""
    communicator, head, more = member.communicator, _NONE, False
    own: list[Array] = []
    error = None
    if value is not NOTHING:
        try:
            head, buffers = packed = pack(value, member.job.same_program)
            if buffers or len(head) > communicator.first_round_limit:
                own = _parts(packed)
                head, more = _SIZES + _sizes(own), True
        except Exception as raised:
            head, more, error = _failure(raised), True, raised

    def rest(heads: list[bytes]) -> list[_Received] | Exception:
        return _publish_rest(member, operation, own, keep_own, error, heads)

    received: list[_Received] = communicator.all_gather_bytes(operation, head, more, rest)
    return received


def _publish_rest(
    member: Member,
    operation: str,
    own: Sequence[Array],
    keep_own: bool,
    error: Exception | None,
    heads: list[bytes],
) -> list[_Received] | Exception:
    if failure := _failures(member, operation, heads, error):
        return failure
    engine, rank = member.engine, member.rank
    senders = [source for source, head in enumerate(heads) if head[:1] == _SIZES]

    def move(step: int, outputs: list[Array]) -> None:
        part = own[step] if step < len(own) else _EMPTY
        if len(senders) > 1:
            engine.all_gather(outputs, part, False)
            return
        (sender,) = senders
        engine.broadcast(part if own else outputs[sender], None, sender, False)
        if own and keep_own:
            outputs[rank][:] = part

    sizes = [_SIZE.unpack(head[1:]) if head[:1] == _SIZES else (0, 0) for head in heads]
    moved = _move(sizes, max(count for _, count in sizes), move, None if keep_own else rank)
    return [packed or head for head, packed in zip(heads, moved, strict=True)]


def _all_to_all_rest(
    member: Member,
    operation: str,
    parts: list[list[Array]],
    error: Exception | None,
    heads: list[bytes],
) -> list[_Received] | Exception:
    if failure := _failures(member, operation, heads, error):
        return failure

    def move(step: int, outputs: list[Array]) -> None:
        inputs = [p[step] if step < len(p) else _EMPTY for p in parts or [[]] * len(heads)]
        member.engine.all_to_all(outputs, inputs, False)

    table = [
        list(_SIZE.iter_unpack(head[1:])) if head[:1] == _SIZES else [(0, 0)] * len(heads)
        for head in heads
    ]
    most_buffers = max(count for row in table for _, count in row)
    moved = _move([row[member.rank] for row in table], most_buffers, move, None)
    return [packed or head for head, packed in zip(heads, moved, strict=True)]


def _own_stream(member: Member, head: bytes) -> bytes:
    return marshal.loads(head[1:])[member.rank] if head[:1] == _STREAMS else _NONE


def _unpack(received: _Received) -> Any:
    if isinstance(received, tuple):
        return unpack(*received)
    if received[:1] == _PLAIN:
        return marshal.loads(received[1:])
    return NOTHING if received == _NONE else loads(received)


def _failure(error: Exception) -> bytes:
    return _FAILED + f"{type(error).__name__}: {error}".encode(errors="replace")[:_LONGEST_ERROR]


def _failures(
    member: Member, operation: str, heads: list[bytes], own: Exception | None
) -> Exception | None:
    failures = [
        f"rank {rank} could not pickle its object ({head[1:].decode(errors='replace')})"
        for rank, head in zip(member.global_ranks, heads, strict=True)
        if head[:1] == _FAILED
    ]
    if not failures:
        return None
    error = DistBackendError(f"{operation}: {'; '.join(failures)}")
    error.__cause__ = own
    return error


def _parts(packed: Packed) -> list[Array]:
    return [] if packed[0] is _NONE else to_parts(packed)


def _sizes(parts: list[Array]) -> bytes:
    return _SIZE.pack(len(parts[0]), len(parts) - 1) if parts else _SIZE.pack(0, 0)


def _move(
    sizes: Sequence[tuple[int, ...]],
    most_buffers: int,
    move: Callable[[int, list[Array]], None],
    skipped: int | None,
) -> list[Packed | None]:
    """Move the manifests, and then every rank's first buffer, its second, and so on.

    `sizes` has each source's manifest length and number of buffers. `move(step, outputs)` makes one
    collective. No memory is allocated for the buffers of the source `skipped`.
    """
    manifests: list[Array] = [np.empty(size, np.uint8) for size, _ in sizes]
    move(0, manifests)
    received: list[Packed | None] = []
    for source, manifest in enumerate(manifests):
        if len(manifest) and source != skipped:
            stream, lengths = read_manifest(manifest)
            buffers: list[Any] = [np.empty(length, np.uint8) for length in lengths]
            received.append((stream, buffers))
        else:
            received.append(None)
    outputs: list[list[Any]] = [packed[1] if packed else [] for packed in received]
    for index in range(most_buffers):
        move(1 + index, [own[index] if index < len(own) else _EMPTY for own in outputs])
    return received
