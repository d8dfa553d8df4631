"""Messages between two ranks, in order: a header in the narrow ring, then the payload by size.

Nothing here waits. Each `advance` moves what it can, and says whether the message is through.
"""

from __future__ import annotations

import contextlib
import struct
from typing import NamedTuple

import numpy as np

from shm._core import MESSAGE_HEADER, Rings, dtype_code
from zmqdist.tensors import Array, bytes_of
from zmqdist.transports.courier import MESSAGE, Courier
from zmqdist.transports.memory import Memory
from zmqdist.transports.table import ZMQ_CHUNK

_HEADER = struct.Struct(MESSAGE_HEADER)
_NARROW, _WIDE, _COURIER = range(3)


class Header(NamedTuple):
    tag: int
    size: int
    dtype: int
    item_size: int
    kind: bytes
    lane: int

    def fits(self, array: Array) -> bool:
        return self.size == array.nbytes and self.dtype == dtype_code(array)

    def describe(self) -> str:
        name = "another dtype"
        if self.kind in b"biufc":
            with contextlib.suppress(TypeError):  # such as an 8-bit float
                name = np.dtype(f"{self.kind.decode()}{self.item_size}").name
        return f"{self.size // max(self.item_size, 1)} elements of {name}"


class Streams:
    """One rank's ends. One thread at a time, with `rings.idle` cleared."""

    def __init__(self, memory: Memory, courier: Courier | None) -> None:
        self.rings: Rings = memory.rings()
        self.rank = memory.rank
        self.courier = courier
        self._memory = memory
        self._widened: set[int] = set()
        self._backlog: dict[int, int] = {}

    def lane_for(self, size: int, to: int) -> int:
        sizes = self._memory.sizes
        if size < sizes.zmq_below:
            return _COURIER
        if size <= sizes.inline:
            return _NARROW
        if to not in self._widened and self._memory.reserve_wide_ring(to):
            self._widened.add(to)
            self.rings.widen(to)
        return _WIDE if to in self._widened else _NARROW  # slow, but it needs no more memory

    def needs_receipt(self, size: int, to: int) -> bool:
        """ZeroMQ takes any amount, so past a chunk its sender waits for the ring to be read."""
        earlier = self._backlog.get(to, 0) if self.rings.unread(self.rank, to) else 0
        self._backlog[to] = earlier + size
        return earlier + size > ZMQ_CHUNK

    def next_header(self, source: int) -> Header | None:
        if self.rings.unread(source, self.rank) < _HEADER.size:
            return None
        raw = bytearray(_HEADER.size)
        self.rings.read(source, False, raw)
        return Header(*_HEADER.unpack(raw))


class Outgoing:
    def __init__(self, streams: Streams, to: int, tag: int, array: Array) -> None:
        self._streams, self._to = streams, to
        self._lane = streams.lane_for(array.nbytes, to)
        kind = array.dtype.kind.encode()
        self._header = _HEADER.pack(
            tag, array.nbytes, dtype_code(array), array.itemsize, kind, self._lane
        )
        self._rest = bytes_of(array).data
        self._receipt = self._lane == _COURIER and streams.needs_receipt(array.nbytes, to)
        if self._lane == _COURIER:
            assert streams.courier
            streams.courier.send(MESSAGE, to, self._rest)
            # The receiver takes this extra byte from the ring once it has the payload.
            self._header, self._rest = self._header + b"\0", self._rest[:0]

    def advance(self) -> bool:
        rings, to = self._streams.rings, self._to
        if self._header:
            self._header = self._header[rings.write(to, False, self._header) :]
            if self._header:
                return False
        self._rest = self._rest[rings.write(to, self._lane == _WIDE, self._rest) :]
        return not self._rest and not (self._receipt and rings.unread(self._streams.rank, to))

    def let_go(self) -> None:
        """Go on from a copy, so that the array may change."""
        self._rest = memoryview(bytes(self._rest))


class Incoming:
    """Reads the payload after `header` into `target`, which has the right size."""

    def __init__(self, streams: Streams, source: int, header: Header, target: Array) -> None:
        self._streams, self._source, self._lane = streams, source, header.lane
        self._target, self._direct = target, header.lane != _COURIER
        self._rest = target.data

    def advance(self) -> bool:
        streams, source = self._streams, self._source
        if self._lane == _COURIER:
            assert streams.courier
            payload = streams.courier.receive(MESSAGE, source)
            if payload is None:
                return False
            self._target[:] = payload
            self._lane, self._rest = _NARROW, memoryview(bytearray(1))
        self._rest = self._rest[streams.rings.read(source, self._lane == _WIDE, self._rest) :]
        return not self._rest

    def let_go(self) -> Array:
        """Go on in a copy of the target, and return that."""
        self._target = self._target.copy()
        if self._direct:
            self._rest = self._target[len(self._target) - len(self._rest) :].data
        return self._target

    @property
    def awaits_courier(self) -> bool:
        return self._lane == _COURIER
