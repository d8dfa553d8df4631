"""Memory that belongs to this process, and that its peers can map. See csrc/core/direct.h.

The arena is one large file without a name, most of which has no memory behind it. Each allocation
reserves a range of pages, and gives them back to the kernel when its last view has been collected.
"""

from __future__ import annotations

import bisect
import errno
import mmap
import os
import threading
import weakref
from collections import deque

import numpy as np
from numpy.typing import NDArray

from shm._core import adopt_arena
from shm.segment import Segment, free_bytes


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
        self._lock = threading.RLock()
        self._is_taking = False
        adopt_arena(self._memory, self._segment.fileno())

    def allocate(self, size: int) -> NDArray[np.uint8]:
        """Raises `OSError` if the memory cannot be had."""
        length = max(size + -size % mmap.PAGESIZE, mmap.PAGESIZE)
        if length > free_bytes():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        start = self._take(length)
        array = np.frombuffer(self._memory, np.uint8, size, start)
        weakref.finalize(array, self._give_back, start, length).atexit = False
        self._segment.reserve(start, length)
        return array

    def _take(self, length: int) -> int:
        with self._lock:
            if self._is_taking:
                raise OSError(
                    errno.EBUSY, "the allocation that this one has interrupted is not done"
                )
            try:
                self._is_taking = True
                while self._returned:
                    self._merge(*self._returned.popleft())
                for index, (start, end) in enumerate(self._unused):
                    if end - start >= length:
                        rest = [(start + length, end)] if end > start + length else []
                        self._unused[index : index + 1] = rest
                        return start
            finally:
                self._is_taking = False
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

    def _give_back(self, start: int, length: int) -> None:
        if os.getpid() == self.pid:  # a forked child shares these pages with their owner
            self._memory.madvise(mmap.MADV_REMOVE, start, length)
            self._returned.append((start, start + length))
