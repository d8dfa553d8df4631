"""File descriptors, and how many more this process may open. ZeroMQ aborts it when none is left."""

import ctypes
import errno
import os
import resource
from collections.abc import Callable

from zmqdist.errors import DistNetworkError

_RESERVE = 32  # for the connections that peers open without asking
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC

_libc = ctypes.CDLL(None, use_errno=True)


class Descriptor:
    """Closes a descriptor when it is collected."""

    _fd = -1  # if Ctrl-C interrupts `__init__`

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def fileno(self) -> int:
        return self._fd

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self._fd >= 0:
            close(self._fd)


def file_in_memory(name: bytes) -> Descriptor:
    """conda's builds of Python lack `os.memfd_create`."""
    if (fd := _libc.memfd_create(name, _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return Descriptor(fd)


def make_room_for(count: int, what: str) -> None:
    """Raise this process's limit, as far as it may, if it cannot open so many more."""
    limit, highest = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = len(os.listdir("/proc/self/fd")) + count + 2 * _RESERVE
    if needed - _RESERVE > highest:
        raise DistNetworkError(
            f"{what} need about {needed} open files, but the limit is {highest}; "
            "raise it with ulimit -n"
        )
    if needed > limit:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(2 * needed, highest), highest))


def has_room_for(count: int, pid: int) -> bool:
    """Whether that process can open so many more and keep its reserve. True if it is hidden."""
    try:
        limit = resource.prlimit(pid, resource.RLIMIT_NOFILE)[0]
        return len(os.listdir(f"/proc/{pid}/fd")) + count + _RESERVE <= limit
    except OSError as error:
        return error.errno not in (errno.EMFILE, errno.ENFILE)


def require_descriptors(who: str = "this process") -> None:
    """Refuse to open a socket, or to take on a client, when the limit is near."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    try:
        used = len(os.listdir("/proc/self/fd"))
    except OSError:  # not even one is left
        used = limit
    if limit - used < _RESERVE:
        raise DistNetworkError(
            f"{who} has too many open files: {used} of the {limit} that it may have, and zmqdist "
            f"keeps {_RESERVE} in reserve; close some, or raise the limit with ulimit -n"
        )
