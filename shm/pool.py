"""Segments that one process fills and lends to another, again and again.

A fresh segment costs several times more to fault in than to fill, so they are kept. The first
byte of each says whose it is: the lender sets it to LENT before it tells the borrower, and the
borrower sets it to FREE when the last of its arrays has gone. Returning a loan takes no message.
"""

from __future__ import annotations

import mmap
import os
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shm._core import copy
from shm.segment import Segment, free_bytes

_FREE, _LENT, _RETIRED = range(3)
_ALIGNMENT = 64
_MOST_SEGMENTS = 32  # for each lender and borrower: every mapping holds a descriptor
_MOST_HELD = 16  # a borrower that keeps more than this takes copies, so that the pool lasts
_IDLE_SECONDS = 5.0


class Loan(NamedTuple):
    name: str
    lengths: list[int]


def _offsets(lengths: Sequence[int]) -> list[int]:
    """Where each buffer starts, and last where they end."""
    offsets = [_ALIGNMENT]
    for length in lengths:
        offsets.append(offsets[-1] + length + -length % _ALIGNMENT)
    return offsets


class _Lent:
    def __init__(self, size: int) -> None:
        self.segment = Segment.create(size)
        try:
            self.memory = self.segment.map()
        except BaseException:
            self.segment.unlink()
            raise
        finally:
            self.segment.close()
        self.used_at = time.monotonic()

    def retire(self) -> None:
        self.memory[0] = _RETIRED
        self.segment.unlink()


class Lender:
    """The segments that this process lends to one other. Thread-safe.

    A loan of `stream_from` bytes or more is written past the cache.
    """

    def __init__(self, stream_from: int) -> None:
        self._stream_from = stream_from
        self._segments: list[_Lent] = []
        self._lock = threading.RLock()
        self._closed = self._taking = False

    def lend(self, buffers: Sequence[memoryview]) -> Loan | None:
        """Copy the buffers into a segment. None if shared memory is short."""
        lengths = [len(buffer) for buffer in buffers]
        *starts, end = _offsets(lengths)
        lent = self._take(end)
        if lent is None:
            return None
        view = memoryview(lent.memory)
        try:
            for start, buffer in zip(starts, buffers, strict=True):
                copy(view[start : start + len(buffer)], buffer, end >= self._stream_from)
        except BaseException:
            lent.memory[0] = _FREE
            raise
        return Loan(lent.segment.name, lengths)

    def recall(self, loan: Loan) -> None:
        """Take back a loan that the borrower never heard of."""
        with self._lock:
            for lent in self._segments:
                if lent.segment.name == loan.name:
                    lent.memory[0] = _FREE

    def outstanding(self) -> int:
        return sum(lent.memory[0] == _LENT for lent in self._segments)

    def trim(self, idle_seconds: float = _IDLE_SECONDS) -> None:
        """Give up the segments that have not been lent for a while."""
        with self._lock:
            self._retire_idle(idle_seconds)

    def close(self) -> None:
        """The borrower's arrays stay valid."""
        with self._lock:
            segments, self._segments, self._closed = self._segments, [], True
        for lent in segments:
            lent.retire()

    def _take(self, size: int) -> _Lent | None:
        with self._lock:
            if self._taking:  # a signal handler has interrupted this very choice
                return None
            try:
                self._taking = True
                fitting = (s for s in self._segments if size <= len(s.memory) <= 4 * size)
                lent = next((s for s in fitting if s.memory[0] == _FREE), None) or self._create(
                    size
                )
                if lent:
                    lent.memory[0], lent.used_at = _LENT, time.monotonic()
                return lent
            finally:
                self._taking = False

    def _create(self, size: int) -> _Lent | None:
        # Round up, so that a later message of a similar size can use the segment again.
        size += -size % max(mmap.PAGESIZE, 1 << max(size.bit_length() - 4, 0))

        def affordable() -> bool:
            return len(self._segments) < _MOST_SEGMENTS and size <= free_bytes() // 2

        if not affordable():
            self._retire_idle(0)
        if self._closed or not affordable():
            return None
        try:
            self._segments.append(_Lent(size))
        except OSError:
            return None
        return self._segments[-1]

    def _retire_idle(self, seconds: float) -> None:
        now = time.monotonic()
        for lent in list(self._segments):
            if lent.memory[0] == _FREE and now - lent.used_at >= seconds:
                self._segments.remove(lent)
                lent.retire()


class Borrower:
    """The segments that one other process lends to this one. Thread-safe."""

    def __init__(self) -> None:
        self._mapped: dict[str, mmap.mmap] = {}
        self._leases: dict[int, weakref.ref[Any]] = {}

    def borrow(self, loan: Loan) -> list[Any]:
        """The buffers, as writable arrays of bytes. The loan ends when the last is collected."""
        memory = self._mapped.get(loan.name)
        if memory is None:
            with Segment.attach(loan.name) as segment:
                memory = self._mapped[loan.name] = segment.map()
        whole = np.frombuffer(memory, np.uint8)
        leases, key, pid = self._leases, id(whole), os.getpid()

        def give_back(_: object) -> None:
            del leases[key]
            if os.getpid() == pid and memory[0] == _LENT:
                memory[0] = _FREE

        leases[key] = weakref.ref(whole, give_back)
        starts = _offsets(loan.lengths)[:-1]
        parts = [whole[at : at + n] for at, n in zip(starts, loan.lengths, strict=True)]
        return parts if len(leases) <= _MOST_HELD else [part.copy() for part in parts]

    def trim(self) -> None:
        """Unmap what the lender has given up."""
        for name, memory in list(self._mapped.items()):
            if memory[0] == _RETIRED:
                self._mapped.pop(name, None)

    def close(self) -> None:
        self._mapped.clear()
