"""Sockets that the kernel hangs up when the launcher ends, however it ends.

Each rank has the kernel kill it when that happens to its own socket; see bootstrap.py. The ranks
cannot share one pipe: before Linux 5.6, and under gVisor, a reader that closes it signals the other
readers too. A pipe for each would cost the launcher a fourth descriptor for every rank.

So a lifeline is a connection that the launcher never accepts. It waits in the queue of a listening
socket, where it needs no descriptor, and is reset when that socket closes.
"""

import contextlib
import os
import socket

from shm import MAX_RANKS


class Lifelines:
    def __init__(self) -> None:
        self._listeners: list[socket.socket] = []

    def new(self) -> socket.socket:
        """The rank's end of a new lifeline."""
        if self._listeners:
            with contextlib.suppress(BlockingIOError, ConnectionRefusedError):
                return _connect(self._listeners[-1])  # unless its queue is full, at somaxconn
        self._listeners.append(listener := socket.socket(socket.AF_UNIX))
        listener.bind(f"\0zmqdist-lifeline-{os.urandom(8).hex()}")  # a name without a file
        listener.listen(MAX_RANKS)
        return _connect(listener)

    def close(self) -> None:
        for listener in self._listeners:
            listener.close()


def _connect(listener: socket.socket) -> socket.socket:
    with contextlib.ExitStack() as on_failure:
        lifeline = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        lifeline.setblocking(False)
        lifeline.connect(listener.getsockname())
        on_failure.pop_all()
    return lifeline
