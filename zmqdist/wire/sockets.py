"""Making sockets, and moving the frames of one message."""

import functools
import os
import select
import sys
from collections.abc import Callable, Sequence
from typing import Any

import zmq

from zmqdist.base import clock
from zmqdist.host.descriptors import require_descriptors
from zmqdist.wire.waiter import Waiter

Frames = Sequence[Any]
"""Anything with the buffer protocol. Frames are copied, so the caller may reuse them at once."""

FLUSH_MS = 500
"""How long closing may wait for messages that are still on their way out."""

# Plain numbers: combining pyzmq's enums costs more than sending a frame.
DONT_WAIT = int(zmq.DONTWAIT)
_MORE = int(zmq.SNDMORE)
_EVENTS, _READABLE = zmq.EVENTS, int(zmq.POLLIN)
_send, _receive, _option = zmq.backend.Socket.send, zmq.backend.Socket.recv, zmq.backend.Socket.get


class Socket(zmq.Socket[bytes]):
    pid: int = 0
    waiter: Any = None

    def needs_closing(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> bool:
        """For finalizers. A forked child can neither use nor close the socket. At the very end
        there is no need, and the modules' globals may have been cleared."""
        return not is_finalizing() and self.pid == os.getpid()

    def __del__(self) -> None:
        if self.needs_closing():
            super().__del__()


class Context(zmq.Context[Socket]):
    def __init__(self) -> None:
        require_descriptors()
        super().__init__()
        self.set(zmq.MAX_SOCKETS, 16384)

    def __del__(self) -> None:
        """pyzmq would close the sockets under daemon threads, or hang in a forked child."""


@functools.cache
def _context_of(pid: int) -> Context:
    return Context()


def shared_context() -> Context:
    return _context_of(os.getpid())


def new_socket(kind: int, endpoint: str, context: Context) -> Socket:
    socket = context.socket(kind, socket_class=Socket)
    poller = select.poll()
    poller.register(int(socket.fd), select.POLLIN)
    socket.waiter = Waiter(lambda seconds: poller.poll(seconds * 1000))
    socket.pid = os.getpid()
    socket.linger = 0
    socket.ipv6 = endpoint.startswith("tcp://[")
    return socket


def bind(socket: Socket, endpoint: str) -> None:
    """pyzmq's own `bind` and `connect` take only paths that are valid UTF-8."""
    zmq.backend.Socket.bind(socket, os.fsencode(endpoint))  # type: ignore[arg-type]


def connect(socket: Socket, endpoint: str) -> None:
    zmq.backend.Socket.connect(socket, os.fsencode(endpoint))  # type: ignore[arg-type]


def has_input(socket: Socket) -> bool:
    return bool(_option(socket, _EVENTS) & _READABLE)  # type: ignore[operator]


def send_frames(socket: Socket, frames: Frames, flags: int = 0) -> None:
    for frame in frames[:-1]:
        _send(socket, frame, flags | _MORE)
    _send(socket, frames[-1], flags)


def receive_frames(socket: Socket, seconds: float = 0) -> list[memoryview] | None:
    """The frames of the next message, writable and not copied; None if none comes in time.

    This waits with `poll`, because pyzmq's own timeouts start again after every signal.
    """
    deadline = clock.monotonic() + seconds
    while True:
        # The descriptor signals a message only after the socket has been seen to be empty.
        if seconds > 0 and not has_input(socket) and not socket.waiter.wait(seconds):
            return None
        try:
            frame: Any = _receive(socket, DONT_WAIT, False)
        except zmq.Again:  # the signal was for something else
            if (seconds := deadline - clock.monotonic()) <= 0:
                return None
        else:
            frames = [memoryview(frame)]
            while frame.more:
                frame = _receive(socket, 0, False)
                frames.append(memoryview(frame))
            return frames
