"""The owner-only folder for this user's sockets. It exists only while something is in it."""

import contextlib
import os
import stat
from collections.abc import Callable
from typing import TypeVar

import shm
from shm.claim import abandoned, remove
from zmqdist.errors import DistNetworkError
from zmqdist.host.variables import path_variable

T = TypeVar("T")
LOCK_SUFFIX = ".lock"


def path() -> str:
    """Not under TMPDIR, which may differ between ranks or be too long for a socket's name."""
    parent = path_variable("ZMQDIST_RUNTIME_DIR") or (
        "/tmp" if os.access("/tmp", os.W_OK) else "/dev/shm"
    )
    return os.path.join(os.path.normpath(parent), f"zmqdist-{os.geteuid()}")


def create_inside(create: Callable[[], T]) -> T:
    """Call `create` with the folder in place, again if another job removed it in between."""
    folder = path()
    while True:
        try:
            os.mkdir(folder, 0o700)
        except FileExistsError:
            pass
        except OSError as error:
            raise DistNetworkError(
                f"cannot make {folder}: {error.strerror}; "
                "set ZMQDIST_RUNTIME_DIR to a folder that you can write to"
            ) from None
        with contextlib.suppress(FileNotFoundError):
            check_private()
            return create()


def check_private() -> None:
    status = os.lstat(path())
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise DistNetworkError(
            f"{path()} is not a folder that only this user can enter; "
            "remove it, or set ZMQDIST_RUNTIME_DIR to another place"
        )


def remove_if_empty() -> None:
    with contextlib.suppress(OSError):
        os.rmdir(path())


def sweep() -> None:
    """Remove the sockets and segments of killed jobs. A live job holds locks on its own."""
    shm.sweep()
    with contextlib.suppress(OSError, DistNetworkError):  # a leftover must not fail a new job
        check_private()
        shm.sweep(path())
        for lock in abandoned(path(), suffix=LOCK_SUFFIX):
            remove(lock.removesuffix(LOCK_SUFFIX))
            remove(lock)
        remove_if_empty()
