"""Whether another process is alive, according to the kernel.

Sockets cannot tell, because a forked child keeps them open, and `kill(pid, 0)` calls a zombie
alive. /proc needs no descriptor for each peer, and shows a death as it begins: a pidfd or a lock
reports it only once the process's memory has been torn down, which can take longer than 100 ms.
"""

from __future__ import annotations

import functools
import os
from typing import NamedTuple

from zmqdist.host.machine import pid_namespace

_UNKNOWN = -1
_EXITING_OR_DUMPING_CORE = 0x4 | 0x200  # PF_EXITING | PF_DUMPCORE
_STATE, _FLAGS, _START_TIME = 0, 6, 19  # fields of /proc/PID/stat, counted after the name


class Process(NamedTuple):
    """Identifies a process. Its start time tells it from a later one that gets the same id."""

    pid: int
    started: int
    namespace: str

    @classmethod
    def of(cls, pid: int) -> Process:
        status = _status(pid)
        return cls(pid, int(status[_START_TIME]) if status else _UNKNOWN, pid_namespace())

    @classmethod
    def current(cls) -> Process:
        return cls.of(os.getpid())

    def is_dead(self) -> bool:
        """False for a process that cannot be seen from here, such as one on another host."""
        if self.namespace != pid_namespace():
            return False
        try:
            status = _status(self.pid)
        except OSError:  # out of descriptors, say; that tells nothing about the peer
            return False
        if not status:
            return not _exists(self.pid)
        return (
            self.started not in (_UNKNOWN, int(status[_START_TIME]))
            or status[_STATE] in b"ZX"
            or bool(int(status[_FLAGS]) & _EXITING_OR_DUMPING_CORE)
        )


def _exists(pid: int) -> bool:
    """For a process that /proc does not show. A zombie counts as alive here."""
    try:
        os.kill(pid, 0)
    except (OSError, OverflowError) as error:
        return not isinstance(error, ProcessLookupError)
    return True


@functools.cache
def _proc_shows_our_ids(own_pid: int) -> bool:
    """A new pid namespace may have kept its parent's /proc, where the same ids mean others."""
    return os.readlink("/proc/self") == str(own_pid)


def _status(pid: int) -> list[bytes]:
    if not _proc_shows_our_ids(os.getpid()):
        return []
    try:
        fd = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
        try:
            return os.read(fd, 1024).rpartition(b")")[2].split(None, _START_TIME + 1)
        finally:
            os.close(fd)
    except (FileNotFoundError, ProcessLookupError):
        return []
