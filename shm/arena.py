"""Memory that belongs to this process, and that its peers can map. See csrc/core/direct.h.

The arena is one large file without a name, most of which has no memory behind it. Each allocation
reserves a range of pages, and gives them back to the kernel when its last view has been collected.
A forked child shares the arrays that existed at the fork, so those are kept until it has gone too.
"""

from __future__ import annotations

import bisect
import contextlib
import errno
import mmap
import os
import threading
import weakref
from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shm._core import adopt_arena
from shm.forks import Forks
from shm.reentry import is_held
from shm.segment import Segment, free_bytes


class _Dropped(NamedTuple):
    """A range whose array this process has dropped, and the forks that it lived through."""

    start: int
    end: int
    first_fork: int
    end_fork: int
    is_recycled: bool


class Arena:
    """A process has only one at a time, since making one tells the engine to use it."""

    def __init__(self, size: int) -> None:
        self.pid = os.getpid()
        self._segment = Segment.create()
        self._segment.unlink()
        self._segment.grow(size + -size % mmap.PAGESIZE)
        self._memory = self._segment.map()
        self._memory.madvise(mmap.MADV_DONTDUMP)  # a core dump would fill in all the unused pages
        self._unused = [(0, len(self._memory))]  # ranges, in order
        self._returned: deque[tuple[int, int]] = deque()  # by finalizers, which may take no lock
        self._inherited: deque[_Dropped] = deque()  # those that a child may still use
        self._spare: dict[int, deque[int]] = {}  # the starts of recycled ranges, by their length
        self._lock = threading.RLock()
        self._forks = Forks(self._segment.fileno())
        os.register_at_fork(before=self._before_fork, after_in_parent=self._after_fork)
        adopt_arena(self._memory, self._segment.fileno())

    def allocate(self, size: int, *, is_recycled: bool = False) -> NDArray[np.uint8]:
        """Raises `OSError` if the memory cannot be had.

        A recycled array keeps its pages when it is dropped, until `free_spares` is called.
        """
        length = _whole_pages(size)
        self._free_inherited()
        if length > free_bytes():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        first_fork, start = self._forks.finished, self._take(length)
        try:
            self._segment.reserve(start, length)
        except BaseException:
            self._free(start, start + length)
            raise
        return self._array(start, size, first_fork, is_recycled)

    def recycled(self, size: int) -> NDArray[np.uint8] | None:
        """A recycled array in the pages of one that has been dropped, if there is one."""
        try:
            first_fork, start = self._forks.finished, self._spare[_whole_pages(size)].pop()
        except LookupError:
            return None
        return self._array(start, size, first_fork, True)

    def free_spares(self) -> None:
        for length, starts in list(self._spare.items()):
            with contextlib.suppress(IndexError):
                while True:
                    self._free(start := starts.pop(), start + length)

    def _array(
        self, start: int, size: int, first_fork: int, is_recycled: bool
    ) -> NDArray[np.uint8]:
        array, end = np.frombuffer(self._memory, np.uint8, size, start), start + _whole_pages(size)
        weakref.finalize(array, self._drop, start, end, first_fork, is_recycled).atexit = False
        return array

    def _take(self, length: int) -> int:
        if is_held(self._lock):
            raise OSError(errno.EBUSY, "the allocation that this one has interrupted is not done")
        with self._lock:
            while self._returned:
                self._merge(*self._returned.popleft())
            for index, (start, end) in enumerate(self._unused):
                if end - start >= length:
                    rest = [(start + length, end)] if end > start + length else []
                    self._unused[index : index + 1] = rest
                    return start
        raise OSError(errno.ENOMEM, "this process's arena has no gap of that size")

    def _merge(self, start: int, end: int) -> None:
        first = after = bisect.bisect(self._unused, (start, end))
        if first and self._unused[first - 1][1] == start:
            first -= 1
            start = self._unused[first][0]
        if after < len(self._unused) and self._unused[after][0] == end:
            end = self._unused[after][1]
            after += 1
        self._unused[first:after] = [(start, end)]

    def _before_fork(self) -> None:
        if os.getpid() == self.pid:
            self._free_inherited()
            self._forks.before_fork()

    def _after_fork(self) -> None:
        if os.getpid() == self.pid:  # a child that forks must keep the lock that it has inherited
            self._forks.after_fork()

    def _drop(self, start: int, end: int, first_fork: int, is_recycled: bool) -> None:
        if os.getpid() == self.pid:  # a forked child shares these pages with their owner
            dropped = _Dropped(start, end, first_fork, self._forks.begun, is_recycled)
            self._free_unless_inherited(dropped)

    def _free_inherited(self) -> None:
        with contextlib.suppress(IndexError):  # another thread is doing the same
            for _ in range(len(self._inherited)):
                self._free_unless_inherited(self._inherited.popleft())

    def _free_unless_inherited(self, dropped: _Dropped) -> None:
        start, end, first_fork, end_fork, is_recycled = dropped
        if self._forks.have_children(first_fork, end_fork):
            self._inherited.append(dropped)
        elif is_recycled:
            self._spare.setdefault(end - start, deque()).append(start)
        else:
            self._free(start, end)

    def _free(self, start: int, end: int) -> None:
        with contextlib.suppress(OSError):  # gVisor cannot free pages, so they wait for reuse
            self._memory.madvise(mmap.MADV_REMOVE, start, end - start)
        self._returned.append((start, end))


def _whole_pages(size: int) -> int:
    return max(size + -size % mmap.PAGESIZE, mmap.PAGESIZE)
