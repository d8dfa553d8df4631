"""Lays an object's arrays out in one segment, from which any number of processes rebuild it.

Its numpy arrays and Arrow buffers become read-only views of the segment. Other buffers, such as a
tensor's, cannot be marked read-only, so they are mapped copy-on-write.
"""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

import numpy as np

from shm.core import Mapping
from zmqdist.base.arrays import Array
from zmqdist.serialization import regions
from zmqdist.serialization.definitions import Receiver
from zmqdist.serialization.pickling import pack, unpack

_ALIGNMENT = 64
_memory: ContextVar[Any] = ContextVar("zmqdist.shared_objects.memory")


class _Place(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int
    order: Literal["C", "F"]

    def view(self, memory: Any) -> Array:
        return np.ndarray(self.shape, self.dtype, memory, self.offset, order=self.order)


class Description(NamedTuple):
    """All that a process needs, besides the segment."""

    stream: bytes
    buffers: list[_Place]

    def rebuild(self, fd: int, read_only: Mapping) -> Any:
        size = len(memoryview(read_only))
        private = Mapping(fd, size, shared=False) if self.buffers else None
        token = _memory.set(read_only)
        try:
            return unpack(self.stream, [place.view(private) for place in self.buffers])
        finally:
            _memory.reset(token)


class Contents:
    """A pickled object, whose arrays have not been copied yet."""

    def __init__(self, value: object, receiver: Receiver) -> None:
        self.size = 0
        self._arrays: list[tuple[_Place, Array]] = []
        stream, buffers = pack(value, receiver, self._reduce)
        places = [self._add(np.frombuffer(buffer, np.uint8)) for buffer in buffers]
        self.description = Description(stream, places)
        self.size = max(self.size, 1)  # since nothing empty can be mapped

    def write(self, fd: int) -> None:
        memory = Mapping(fd, self.size)
        for place, array in self._arrays:
            place.view(memory)[...] = array

    def _add(self, array: Array) -> _Place:
        order: Literal["C", "F"] = "F" if array.flags.fnc else "C"
        place = _Place(array.shape, array.dtype, self.size, order)
        self._arrays.append((place, array))
        self.size += array.nbytes + -array.nbytes % _ALIGNMENT
        return place

    def _reduce(self, value: Any) -> Any:
        kind = type(value)
        if kind in (np.ndarray, np.memmap):
            return None if value.dtype.hasobject else (_array_at, (self._add(value),))
        return regions.reduce_arrow_buffer(value)


def _array_at(place: _Place) -> Array:
    return place.view(_memory.get())
