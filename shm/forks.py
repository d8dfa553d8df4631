"""Tells whether a forked child may still be using a part of a shared file.

The forks are numbered. For each, the child inherits a lock on the byte of the file that has that
number, and so do its own children. The lock is held through a mapping, and not a descriptor. So it
lasts exactly as long as the child's other mappings do: until it exits or starts another program.
"""

import contextlib
import fcntl
import os
import struct
import threading

from shm._core import Mapping

_LOCK = struct.Struct("hhqqi4x")  # struct flock: type, whence, start, length, process id


class Forks:
    """Call `before_fork` and `after_fork` in the parent, around each fork."""

    def __init__(self, fd: int) -> None:
        self.begun = self.finished = 0
        self._fd = fd
        self._forking = threading.RLock()
        self._holder: Mapping | None = None
        self._without_lock: set[int] = set()  # their children count as alive for ever

    def have_children(self, first: int, end: int) -> bool:
        """Whether any of the forks from `first` up to `end` may have a child left."""
        if first == end:
            return False
        if any(first <= number < end for number in self._without_lock.copy()):
            return True
        wanted = _LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, first, end - first, 0)
        found: int = _LOCK.unpack(fcntl.fcntl(self._fd, fcntl.F_OFD_GETLK, wanted))[0]
        return found != fcntl.F_UNLCK

    def before_fork(self) -> None:
        self._forking.acquire()
        number = self.begun
        self._without_lock.add(number)
        self.begun += 1
        with contextlib.suppress(OSError), open(f"/proc/self/fd/{self._fd}", "rb") as file:
            lock = _LOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, number, 1, 0)
            fcntl.fcntl(file, fcntl.F_OFD_SETLK, lock)
            self._holder = Mapping(file.fileno(), 1, writable=False)
            self._without_lock.remove(number)

    def after_fork(self) -> None:
        self._holder, self.finished = None, self.begun
        with contextlib.suppress(RuntimeError):  # this object was made during the fork
            self._forking.release()
