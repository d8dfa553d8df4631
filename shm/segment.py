"""Owner-only POSIX shared memory that cannot raise SIGBUS and does not outlive its users."""

from __future__ import annotations

import contextlib
import errno
import mmap
import os
import re
import sys
import weakref

from shm import _core, cgroup
from shm.claim import abandoned, claim, remove

_FOLDER = "/dev/shm"
# Importing posix_ipc would turn a free-threaded Python's GIL on. So there a segment is opened as
# the file in `_FOLDER` that it is.
if "t" in sys.abiflags:
    _DEFAULT_PLACE = _FOLDER
else:
    import posix_ipc

    _DEFAULT_PLACE = ""
_CHECKED_FROM = 2**20
_PREFIX, _SUFFIX = "zmqdist-", ".segment"
_NAME = re.compile(rf"(/.*)?/{_PREFIX}[0-9a-f]+\{_SUFFIX}", re.DOTALL)


class Segment:
    """An open piece of POSIX shared memory that only this user can reach.

    One process calls `create`, and the others `attach` by name. Then any of them calls `unlink`,
    after which the memory lasts exactly as long as some process has it open or mapped. Leaving a
    `with` block unlinks and closes it.

    Args:
        name: The segment's name. Use `create` or `attach` rather than calling the class.
        fd: Its open descriptor, which the segment will close.

    Example:
        >>> with shm.Segment.create(4096) as segment, shm.Segment.attach(segment.name) as other:
        ...     segment.map()[:5] = b"hello"
        ...     other.map()[:5]
        b'hello'
    """

    def __init__(self, name: str, fd: int) -> None:
        self.name = name
        self._fd = fd
        self._close = weakref.finalize(self, os.close, fd)
        self._close.atexit = False

    @classmethod
    def create(cls, size: int = 0, *, folder: str | None = None) -> Segment:
        """Make a new segment.

        Args:
            size: The number of bytes to reserve.
            folder: Make an ordinary file in this folder instead, for when shared memory is full.

        Returns:
            The open segment.

        Raises:
            OSError: That much memory cannot be had.
        """
        place = os.path.abspath(folder) if folder else _DEFAULT_PLACE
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
        """Open a segment that another process of this user has made.

        Args:
            name: That segment's `name`.

        Returns:
            The open segment.

        Raises:
            FileNotFoundError: It has been unlinked.
            PermissionError: It belongs to another user, or is open to others.
        """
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
        """The segment's length in bytes, reserved or not."""
        return os.fstat(self.fileno()).st_size

    def reserve(self, offset: int, length: int) -> None:
        """Back a range with memory, growing the segment if need be.

        Touch only reserved ranges. Any other may raise SIGBUS when shared memory is full.

        Args:
            offset: Where the range starts, in bytes.
            length: Its length in bytes.

        Raises:
            OSError: That much memory cannot be had.
        """
        if length >= _CHECKED_FROM and length > cgroup.free_memory():  # the kernel would kill us
            raise OSError(errno.ENOMEM, "that would exceed the memory limit of this control group")
        _core.reserve(self.fileno(), offset, length)

    def grow(self, size: int) -> None:
        """Make the segment longer, without reserving any memory.

        Args:
            size: The least length that it should have, in bytes.
        """
        os.ftruncate(self.fileno(), max(size, self.size))

    def map(self, offset: int = 0, length: int = 0, *, writable: bool = True) -> mmap.mmap:
        """Map a range of the segment into this process.

        Args:
            offset: Where the range starts. It must be a multiple of the page size.
            length: Its length in bytes; 0 for the rest of the segment.
            writable: Whether this process may write to it.

        Returns:
            An `mmap.mmap`, which stays valid after `close`.
        """
        access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
        return mmap.mmap(self.fileno(), length, access=access, offset=offset)

    def unlink(self) -> None:
        """Remove the segment's name, so that nobody else can attach. Doing so twice is harmless."""
        if _is_file(self.name):
            remove(self.name)
            return
        with contextlib.suppress(posix_ipc.ExistentialError):
            posix_ipc.unlink_shared_memory(self.name)

    def close(self) -> None:
        """Close the descriptor. Mappings stay valid."""
        self._close()

    def __enter__(self) -> Segment:
        return self

    def __exit__(self, *_: object) -> None:
        self.unlink()
        self.close()

    def fileno(self) -> int:
        """Return the descriptor. Do not close it yourself."""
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
    """Return how many bytes of shared memory can still be reserved, within a container's limit."""
    try:
        status = os.statvfs(_FOLDER)
    except OSError:
        return 0
    unlimited = status.f_blocks == 0
    pages = os.sysconf("SC_AVPHYS_PAGES") if unlimited else status.f_bavail
    return int(min(pages * (mmap.PAGESIZE if unlimited else status.f_frsize), cgroup.free_memory()))


def sweep(folder: str = _FOLDER) -> None:
    """Remove this user's segments whose maker died before it had unlinked them.

    Args:
        folder: Where to look.
    """
    for path in abandoned(folder, _PREFIX, _SUFFIX):
        remove(path)
