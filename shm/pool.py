"""Segments that one process fills and lends to another, again and again.

A fresh segment costs several times more to fault in than to fill, so they are kept. The first
word of each says whose it is: the lender sets it to LENT before it tells the borrower, and it
becomes FREE when the last of the borrower's arrays has gone. Returning a loan takes no message.
Either end may set it to RETIRED, after which the segment is never lent again.

A lender with several borrowers *holds* its loans instead: it passes on their descriptors, and ends
each loan itself. Several borrowers may then map one loan, copy-on-write. A borrower that has kept
an array sets the word to RETIRED before it lets the lender know that it has finished.
"""

from __future__ import annotations

import math
import mmap
import os
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from shm import reentry
from shm._core import FREE, LENT, RETIRED, LoanSegment, Mapping, copy
from shm.segment import Segment, free_bytes

_ALIGNMENT = 64
_MOST_SEGMENTS = 32  # for each lender and borrower
_MOST_HELD = 16  # a borrower that keeps more than this takes copies, so that the pool lasts
_MOST_PINNED = 16  # a buffer is copied if keeping it would keep one so many times as large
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


def _parts(whole: Any, lengths: Sequence[int]) -> list[Any]:
    return [whole[at : at + n] for at, n in zip(_offsets(lengths), lengths, strict=False)]


def _as_array(memory: Any) -> Any:
    import numpy as np  # only now, so that a pool's worker starts without it

    return np.frombuffer(memoryview(memory), np.uint8)


class _Lent:
    def __init__(self, size: int, is_held: bool) -> None:
        self.segment, self.is_held = Segment.create(), is_held
        try:
            if is_held:  # its borrowers need no name, and so no kill can strand the memory
                self.segment.unlink()
            self.segment.reserve(0, size)
            self.memory = LoanSegment(self.segment.fileno(), size, borrowed=False)
        except BaseException:
            self.segment.unlink()
            raise
        finally:
            if not is_held:
                self.segment.close()
        self.used_at = time.monotonic()

    def retire(self) -> None:
        self.memory.state = RETIRED
        self.segment.unlink()


class HeldLoan:
    """A loan that lasts as long as this object."""

    _pid: int | None = None  # if Ctrl-C interrupts `__init__`

    def __init__(self, lent: _Lent, loan: Loan) -> None:
        self.loan, self._lent, self._pid = loan, lent, os.getpid()

    def fileno(self) -> int:
        return self._lent.segment.fileno()

    def buffers(self) -> list[memoryview]:
        return _parts(memoryview(self._lent.memory), self.loan.lengths)

    def __del__(self, getpid: Any = os.getpid) -> None:
        if self._pid == getpid():
            lent = self._lent
            if lent.memory.state == LENT:
                lent.memory.state = FREE
            lent.is_held = False


class Lender:
    """The segments that this process lends to one other, or holds for several. Thread-safe.

    A loan of `stream_from` bytes or more is written past the cache.
    """

    def __init__(self, stream_from: int, most_segments: int = _MOST_SEGMENTS) -> None:
        self._stream_from, self._most_segments = stream_from, most_segments
        self._segments: list[_Lent] = []
        self._lock = threading.RLock()
        self._closed = False

    def lend(self, buffers: Sequence[memoryview]) -> Loan | None:
        """Copy the buffers into a segment. None if shared memory is short."""
        lent = self._fill(buffers, False)
        return Loan(lent.segment.name, [*map(len, buffers)]) if lent else None

    def hold(self, buffers: Sequence[memoryview]) -> HeldLoan | None:
        """As `lend`. One lender must use only one of the two."""
        lent = self._fill(buffers, True)
        return HeldLoan(lent, Loan(lent.segment.name, [*map(len, buffers)])) if lent else None

    def recall(self, loan: Loan) -> None:
        """Take back a loan that the borrower never heard of."""
        with self._lock:
            for lent in self._segments:
                if lent.segment.name == loan.name:
                    lent.memory.state = FREE

    def outstanding(self) -> int:
        return sum(lent.is_held or lent.memory.state == LENT for lent in self._segments)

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

    def _fill(self, buffers: Sequence[memoryview], holds: bool) -> _Lent | None:
        *starts, end = _offsets([*map(len, buffers)])
        if (lent := self._take(end, holds)) is None:
            return None
        view = memoryview(lent.memory)
        try:
            for start, buffer in zip(starts, buffers, strict=True):
                copy(view[start : start + len(buffer)], buffer, end >= self._stream_from)
        except BaseException:
            lent.memory.state, lent.is_held = FREE, False
            raise
        return lent

    def _take(self, size: int, holds: bool) -> _Lent | None:
        if reentry.is_held(self._lock):
            return None
        with self._lock:
            fitting = (s for s in self._segments if size <= s.memory.size <= 4 * size)
            free = (s for s in fitting if not s.is_held and s.memory.state == FREE)
            if lent := next(free, None) or self._create(size, holds):
                lent.memory.state, lent.is_held, lent.used_at = LENT, holds, time.monotonic()
            return lent

    def _create(self, size: int, holds: bool) -> _Lent | None:
        # Round up, so that a later message of a similar size can use the segment again.
        size += -size % max(mmap.PAGESIZE, 1 << max(size.bit_length() - 4, 0))

        self._retire_idle(math.inf)

        def affordable() -> bool:
            return len(self._segments) < self._most_segments and size <= free_bytes() // 2

        if not affordable():
            self._retire_idle(0)
        if self._closed or not affordable():
            return None
        try:
            self._segments.append(_Lent(size, holds))
        except OSError:
            return None
        return self._segments[-1]

    def _retire_idle(self, seconds: float) -> None:
        now = time.monotonic()
        for lent in list(self._segments):
            state = LENT if lent.is_held else lent.memory.state
            if state == RETIRED or (state == FREE and now - lent.used_at >= seconds):
                self._segments.remove(lent)
                lent.retire()


class Borrower:
    """The segments that one other process lends to this one. Thread-safe."""

    def __init__(self) -> None:
        self._mapped: dict[str, LoanSegment] = {}
        self._private: dict[str, tuple[Mapping, weakref.ref[Any]]] = {}
        self._read: list[tuple[LoanSegment, weakref.ref[Any]]] = []

    def borrow(self, loan: Loan, fd: int | None = None) -> list[Any]:
        """The buffers, as writable arrays of bytes. The loan ends when the last is collected.

        A held loan comes with its descriptor.
        """
        parts = _parts(_as_array(self._map(loan, fd)), loan.lengths)
        if self._holds_too_many():
            return [part.copy() for part in parts]
        least = max(loan.lengths) // _MOST_PINNED
        return [part.copy() if len(part) < least else part for part in parts]

    def borrow_private(self, loan: Loan, fd: int) -> list[Any]:
        """As `borrow`, for a held loan that others read too. Writes do not reach them."""
        memory = self._map(loan, fd)
        private, earlier = self._private.pop(loan.name, (None, None))
        # Checking a mapping takes a tenth of the time that faulting in a new one does.
        if not (private and earlier and earlier() is None and private.is_unwritten()):
            private = Mapping(fd, memory.size, shared=False)
        whole = _as_array(private)
        self._private[loan.name] = private, weakref.ref(whole)
        self._read.append((memory, weakref.ref(whole)))
        return _parts(whole, loan.lengths)

    def retire_kept(self, has_forked: bool) -> None:
        """Keep the lender from reusing the held loans whose arrays live on, here or in a child."""
        for memory, whole in self._read:
            if has_forked or whole() is not None:
                memory.state = RETIRED
        self._read.clear()
        for memory in self._mapped.values():
            if memory.views:
                memory.state = RETIRED

    def trim(self) -> None:
        """Let go of the retired segments. Each stays mapped while it has arrays in it."""
        for name, memory in self._mapped.copy().items():
            if memory.state == RETIRED:
                self._mapped.pop(name, None)
                self._private.pop(name, None)

    def close(self) -> None:
        self._mapped.clear()

    def _map(self, loan: Loan, fd: int | None) -> LoanSegment:
        if (memory := self._mapped.get(loan.name)) is None:
            self.trim()
            with (
                Segment.attach(loan.name) if fd is None else Segment(loan.name, os.dup(fd)) as file
            ):
                memory = LoanSegment(file.fileno(), file.size, borrowed=True)
            self._mapped[loan.name] = memory
        return memory

    def _holds_too_many(self) -> bool:
        if len(self._mapped) <= _MOST_HELD:
            return False
        return sum(memory.views > 0 for memory in self._mapped.copy().values()) > _MOST_HELD
