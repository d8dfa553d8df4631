"""Owner-only POSIX shared memory that cannot raise SIGBUS and does not outlive its users."""

from __future__ import annotations

import contextlib
import errno
import mmap
import os
import re
import weakref

import posix_ipc

from shm import cgroup
from shm.claim import abandoned, claim, remove

_FOLDER = "/dev/shm"
_CHECKED_FROM = 2**20
_PREFIX, _SUFFIX = "zmqdist-", ".segment"
_NAME = re.compile(rf"(/.*)?/{_PREFIX}[0-9a-f]+\{_SUFFIX}", re.DOTALL)


class Segment:
    """An open segment. One process creates it, the others attach by name, then any unlinks it.

    After that the memory lasts exactly as long as some process has it open or mapped::

        with Segment.create(4096) as segment:
            tell_the_others(segment.name)
            memory = segment.map()
    """

    def __init__(self, name: str, fd: int) -> None:
        self.name = name
        self._fd = fd
        self._close = weakref.finalize(self, os.close, fd)
        self._close.atexit = False

    @classmethod
    def create(cls, size: int = 0, *, folder: str | None = None) -> Segment:
        """Make a segment with `size` bytes reserved; `OSError` if they cannot be had.

        With `folder` it is an ordinary file there, for when shared memory is full.
        """
        place = os.path.abspath(folder) if folder else ""
        while True:
            name = f"{place}/{_PREFIX}{os.urandom(8).hex()}{_SUFFIX}"
            segment = cls(name, _open(name, os.O_CREAT | os.O_EXCL))
            if claim(segment._fd):
                break
            segment.close()  # another job's sweep came between the two steps
        try:
            segment.reserve(0, size)
        except BaseException:
            segment.unlink()
            segment.close()
            raise
        return segment

    @classmethod
    def attach(cls, name: str) -> Segment:
        """Open a segment that another process of this user has made."""
        if not _NAME.fullmatch(name):
            raise ValueError(f"{name!r} is not the name of a segment")
        segment = cls(name, _open(name, 0))
        status = os.fstat(segment._fd)
        if status.st_uid != os.geteuid() or status.st_mode & 0o077:
            segment.close()
            raise PermissionError(errno.EACCES, "the segment is not private to this user", name)
        return segment

    @property
    def size(self) -> int:
        return os.fstat(self.fileno()).st_size

    def reserve(self, offset: int, length: int) -> None:
        """Back a range with memory, growing the segment if need be. Touch only reserved ranges."""
        if length >= _CHECKED_FROM and length > cgroup.free_memory():  # the kernel would kill us
            raise OSError(errno.ENOMEM, "that would exceed the memory limit of this control group")
        if length:
            os.posix_fallocate(self.fileno(), offset, length)

    def grow(self, size: int) -> None:
        """Make room to map `size` bytes, without reserving any."""
        os.ftruncate(self.fileno(), max(size, self.size))

    def map(self, offset: int = 0, length: int = 0, *, writable: bool = True) -> mmap.mmap:
        """Map a range, or all of it. The mapping outlives `close`."""
        access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
        return mmap.mmap(self.fileno(), length, access=access, offset=offset)

    def unlink(self) -> None:
        """Remove the name, if nobody has yet."""
        if _is_file(self.name):
            remove(self.name)
            return
        with contextlib.suppress(posix_ipc.ExistentialError):
            posix_ipc.unlink_shared_memory(self.name)

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Segment:
        return self

    def __exit__(self, *_: object) -> None:
        self.unlink()
        self.close()

    def fileno(self) -> int:
        """The descriptor, which stays the segment's to close."""
        if not self._close.alive:
            raise ValueError("the segment is closed")
        return self._fd


def _is_file(name: str) -> bool:
    return name.count("/") > 1


def _open(name: str, flags: int) -> int:
    if _is_file(name):
        return os.open(name, flags | os.O_RDWR | os.O_NOFOLLOW, 0o600)
    try:
        fd: int = posix_ipc.SharedMemory(name, flags, mode=0o600).fd
    except posix_ipc.ExistentialError as error:
        raise FileNotFoundError(errno.ENOENT, str(error), name) from None
    except (posix_ipc.Error, ValueError, MemoryError) as error:
        raise OSError(f"cannot open shared memory {name}: {error}") from None
    return fd


def free_bytes() -> int:
    """How much shared memory can still be reserved, within a container's memory limit too."""
    try:
        status = os.statvfs(_FOLDER)
    except OSError:
        return 0
    unlimited = status.f_blocks == 0
    pages = os.sysconf("SC_AVPHYS_PAGES") if unlimited else status.f_bavail
    return int(min(pages * (mmap.PAGESIZE if unlimited else status.f_frsize), cgroup.free_memory()))


def sweep(folder: str = _FOLDER) -> None:
    """Remove the segments whose maker died before all had attached."""
    for path in abandoned(folder, _PREFIX, _SUFFIX):
        remove(path)
