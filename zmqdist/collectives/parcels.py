"""Moves pickled objects between the ranks of a group, whatever their sizes.

In one round each rank tells the others what it has: a small object itself, the sizes of a larger
one, or that it has failed. Then each rank's stream moves, and its arrays one by one.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from pickle import loads
from typing import Any

import numpy as np

from zmqdist.collectives.group import ProcessGroup
from zmqdist.errors import DistBackendError
from zmqdist.pickling import Packed, Packer, unpack
from zmqdist.tensors import Array
from zmqdist.transports.table import Sizes

NOTHING: Any = object()
"""In place of an object: this rank sends none, or got none."""

# The first byte of a head. Every pickle starts with _WHOLE, and the two below it need more rounds.
_FAILED, _SIZES, _WHOLE, _NONE = b"F", b"S", b"\x80", b"\xff"
_SIZE = struct.Struct("<QI")  # the manifest's bytes, and the number of buffers
_EMPTY = np.empty(0, np.uint8)
_LONGEST_ERROR = 1000


def spread(group: ProcessGroup, operation: str, value: Any, keep_own: bool = True) -> list[Any]:
    """Send `value` to every rank; return what each sent.

    A sole sender that needs no copy of its own value may clear `keep_own`.
    """
    link = group._link
    link.watch.raise_if_forked()
    parcel, error = None, None
    try:
        parcel = _pack(group, value)
        head = _head(link.sizes, parcel)
    except Exception as raised:
        head, error = _FAILED + _text(raised), raised

    heads, moved = link.turns.run(_spread, group, operation, head, parcel, error, keep_own)
    if moved is None and keep_own and _NONE not in heads:
        return list(map(loads, heads))
    received = moved or heads
    if not keep_own:
        received[group._rank] = _NONE
    return [_unpack(each) for each in received]


def _spread(
    group: ProcessGroup,
    operation: str,
    head: bytes,
    parcel: Packed | None,
    error: Exception | None,
    keep_own: bool,
) -> tuple[list[Any], list[bytes | Packed] | None]:
    """Every rank's head and, if those were not all there was, what each has sent."""
    heads = group._link.swap_bytes(operation, head)
    if min(heads) >= _WHOLE:
        return heads, None
    _raise_failures(group, operation, heads, error)
    return heads, _spread_rest(group, heads, _parts(parcel) if head[:1] == _SIZES else [], keep_own)


def _spread_rest(
    group: ProcessGroup, heads: list[bytes], own: list[Array], keep_own: bool
) -> list[bytes | Packed]:
    link, rank = group._link, group._rank
    senders = [source for source, head in enumerate(heads) if head[:1] == _SIZES]

    def move(step: int, outputs: list[Array]) -> None:
        part = own[step] if step < len(own) else _EMPTY
        if len(senders) > 1:
            link.call("all_gather", outputs, part)
            return
        (sender,) = senders
        link.call("broadcast", part if own else outputs[sender], group._names[sender])
        if own and keep_own:
            outputs[rank][:] = part

    sizes = [_SIZE.unpack(head[1:]) if head[:1] == _SIZES else (0, 0) for head in heads]
    moved = _move(sizes, max(count for _, count in sizes), move, None if keep_own else rank)
    return [parcel or head for head, parcel in zip(heads, moved, strict=True)]


def route(group: ProcessGroup, operation: str, values: Sequence[Any]) -> list[Any]:
    """Send `values[i]` to rank i; return what each rank sent to this one."""
    link = group._link
    link.watch.raise_if_forked()
    error = None
    try:
        parts = [_parts(_pack(group, value)) for value in values]
        head = _SIZES + b"".join(map(_sizes, parts))
    except Exception as raised:
        head, error = _FAILED + _text(raised), raised

    def move(step: int, outputs: list[Array]) -> None:
        link.call("all_to_all", outputs, [p[step] if step < len(p) else _EMPTY for p in parts])

    def task() -> list[Packed | None]:
        heads = link.swap_bytes(operation, head)
        _raise_failures(group, operation, heads, error)
        table = [list(_SIZE.iter_unpack(head[1:])) for head in heads]
        most = max(count for row in table for _, count in row)
        return _move([row[group._rank] for row in table], most, move, None)

    return [_unpack(parcel or _NONE) for parcel in link.turns.run(task)]


def _pack(group: ProcessGroup, value: Any) -> Packed | None:
    if value is NOTHING:
        return None
    family = group._family
    try:
        packer: Packer = family.packers.pop()
    except IndexError:
        packer = Packer(family.same_program)
    try:
        return packer.pack(value)
    finally:
        family.packers.append(packer)


def _unpack(parcel: bytes | Packed) -> Any:
    if type(parcel) is tuple:
        return unpack(*parcel)
    return NOTHING if parcel == _NONE else loads(parcel)  # type: ignore[arg-type]


def _head(sizes: Sizes, parcel: Packed | None) -> bytes:
    if parcel is None:
        return _NONE
    stream, buffers = parcel
    if not buffers and not sizes.zmq_below and len(stream) <= sizes.mailbox:
        return stream
    return _SIZES + _SIZE.pack(8 * len(buffers) + len(stream), len(buffers))


def _text(error: Exception) -> bytes:
    return f"{type(error).__name__}: {error}".encode(errors="replace")[:_LONGEST_ERROR]


def _raise_failures(
    group: ProcessGroup, operation: str, heads: list[bytes], own: Exception | None
) -> None:
    failures = [
        f"rank {name} could not pickle its object ({head[1:].decode(errors='replace')})"
        for name, head in zip(group._names, heads, strict=True)
        if head[:1] == _FAILED
    ]
    if failures:
        raise DistBackendError(f"{operation}: {'; '.join(failures)}") from own


def _parts(parcel: Packed | None) -> list[Array]:
    """The manifest, which is the buffers' sizes and then the stream; and the buffers."""
    if parcel is None:
        return []
    stream, buffers = parcel
    lengths = np.array([len(buffer) for buffer in buffers], "<u8").tobytes()
    parts = [memoryview(lengths + stream), *buffers]
    return [np.frombuffer(part, np.uint8) for part in parts]


def _sizes(parts: list[Array]) -> bytes:
    return _SIZE.pack(len(parts[0]), len(parts) - 1) if parts else _SIZE.pack(0, 0)


def _move(
    sizes: Sequence[tuple[int, ...]],
    most_buffers: int,
    move: Callable[[int, list[Array]], None],
    skipped: int | None,
) -> list[Packed | None]:
    manifests: list[Array] = [np.empty(size, np.uint8) for size, _ in sizes]
    move(0, manifests)
    buffers: list[list[Any]] = []
    for source, (manifest, (_, count)) in enumerate(zip(manifests, sizes, strict=True)):
        lengths = np.frombuffer(manifest, "<u8", count) if source != skipped else ()
        buffers.append([np.empty(int(length), np.uint8) for length in lengths])
    for index in range(most_buffers):
        move(1 + index, [own[index] if index < len(own) else _EMPTY for own in buffers])
    return [
        (manifest[8 * count :].tobytes(), own) if size else None
        for manifest, (size, count), own in zip(manifests, sizes, buffers, strict=True)
    ]
