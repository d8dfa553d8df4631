"""The wire format of an object that moves between ranks: a manifest, and then each buffer.

The manifest holds the number of buffers, the length of each, and the pickle stream. Its receiver
can therefore allocate the buffers before they come.
"""

import struct

import numpy as np

from zmqdist.base.arrays import Array
from zmqdist.serialization.pickling import Packed

_NUMBER = struct.Struct("<Q")


def to_parts(packed: Packed) -> list[Array]:
    """The manifest and then the buffers, as arrays of bytes."""
    stream, buffers = packed
    lengths = struct.pack(f"<{1 + len(buffers)}Q", len(buffers), *map(len, buffers))
    return [np.frombuffer(part, np.uint8) for part in (memoryview(lengths + stream), *buffers)]


def read_manifest(manifest: Array) -> tuple[bytes, tuple[int, ...]]:
    """The pickle stream, and the length of each buffer that follows."""
    (count,) = _NUMBER.unpack_from(manifest.data)
    lengths = struct.unpack_from(f"<{count}Q", manifest.data, _NUMBER.size)
    return manifest[_NUMBER.size * (1 + count) :].tobytes(), lengths
