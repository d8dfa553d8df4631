"""Tells a live process's files from a dead one's: the owner of a file holds a lock on it.

The kernel drops the lock however its holder ends, and no other process id or clock is involved.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator


def claim(fd: int) -> bool:
    """Lock an open file. False if another process holds the lock, or has just removed the file."""
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return os.fstat(fd).st_nlink > 0


def abandoned(folder: str, prefix: str = "", suffix: str = "") -> Iterator[str]:
    """Yield this user's unclaimed files, each claimed until the caller asks for the next."""
    try:
        names = os.listdir(folder)
    except OSError:
        return
    for name in names:
        if not (name.startswith(prefix) and name.endswith(suffix)):
            continue
        path = os.path.join(folder, name)
        try:
            fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError:
            continue
        try:
            if os.fstat(fd).st_uid == os.geteuid() and claim(fd):
                yield path
        finally:
            os.close(fd)


def remove(path: str) -> None:
    """Unlink a file that somebody else may have unlinked first."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
