"""The one layout in which a pickle and its buffers travel: a manifest, and then each buffer.

The manifest holds the number of buffers, the length of the pickle stream and of each buffer, and
the stream. A receiver that reads it first can allocate the buffers before they come. In a frame,
which is all of these in one piece of memory, each buffer starts at a multiple of 64 bytes.
"""

import struct
from collections.abc import Sequence
from typing import Any

from zmqdist.serialization.pickling import Packed, unpack

FIRST_BYTE = 0
"""Of a manifest. No pickle stream starts with it."""

_COUNTS = struct.Struct("<BxxxIQ")
_ALIGNMENT = 64


def manifest_of(packed: Packed) -> bytes:
    stream, buffers = packed
    lengths = struct.pack(f"<{len(buffers)}Q", *map(len, buffers))
    return _COUNTS.pack(FIRST_BYTE, len(buffers), len(stream)) + lengths + stream


def read_manifest(memory: Any) -> tuple[memoryview, tuple[int, ...]]:
    """The pickle stream, and the length of each buffer."""
    _, count, length = _COUNTS.unpack_from(memory)
    start = _COUNTS.size + 8 * count
    lengths = struct.unpack_from(f"<{count}Q", memory, _COUNTS.size)
    return memoryview(memory)[start : start + length], lengths


def parts_of(packed: Packed) -> list[Any]:
    """Buffers that make up the frame when they are joined. The large ones are not copied."""
    parts: list[Any] = [manifest_of(packed)]
    for buffer in packed[1]:
        parts += bytes(-len(parts[-1]) % _ALIGNMENT), buffer
    return parts


def read_frame(memory: Any) -> tuple[memoryview, Sequence[Any]]:
    """The pickle stream, and a slice of the memory for each buffer."""
    stream, lengths = read_manifest(memory)
    end, buffers = _COUNTS.size + 8 * len(lengths) + len(stream), []
    for length in lengths:
        start = end + -end % _ALIGNMENT
        buffers.append(memory[start : (end := start + length)])
    return stream, buffers


def to_bytes(packed: Packed) -> bytes:
    """A copy in one piece: the frame, or only the stream if there are no buffers."""
    return b"".join(parts_of(packed)) if packed[1] else packed[0]


def to_bytes_within(packed: Packed, limit: int) -> bytes | None:
    """As `to_bytes`, or None if that would be longer than the limit."""
    if len(packed[0]) + sum(map(len, packed[1])) > limit:
        return None
    return data if len(data := to_bytes(packed)) <= limit else None


def load(data: bytes) -> Any:
    """The object in what `to_bytes` has returned."""
    if data[0] != FIRST_BYTE:
        return unpack(data)
    stream, buffers = read_frame(memoryview(data))
    return unpack(stream, [bytearray(buffer) for buffer in buffers])
