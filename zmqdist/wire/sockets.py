"""Making sockets, and moving the frames of one message."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import zmq

Frames = Sequence[Any]
"""Anything with the buffer protocol. Frames are copied, so the caller may reuse them at once."""

FLUSH_MS = 500
"""How long closing may wait for messages that are still on their way out."""

# Plain numbers: combining pyzmq's enums costs more than sending a frame.
DONT_WAIT = int(zmq.DONTWAIT)
_MORE = int(zmq.SNDMORE)
_send = zmq.backend.Socket.send


class Socket(zmq.Socket[bytes]):
    pid: int = 0

    def __del__(self) -> None:
        if self.pid == os.getpid():  # a forked child can neither use nor close it
            super().__del__()


class Context(zmq.Context[Socket]):
    _socket_class = Socket

    def __init__(self) -> None:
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
    socket = context.socket(kind)
    socket.pid = os.getpid()
    socket.linger = 0
    socket.ipv6 = endpoint.startswith("tcp://[")
    return socket


def send_frames(socket: Socket, frames: Frames, flags: int = 0) -> None:
    for frame in frames[:-1]:
        _send(socket, frame, flags | _MORE)
    _send(socket, frames[-1], flags)


def receive_frames(socket: Socket, flags: int = 0) -> list[memoryview]:
    """The frames of the next message, writable and not copied."""
    frame: Any = socket.recv(flags, False)
    frames = [memoryview(frame)]
    while frame.more:
        frame = socket.recv(0, False)
        frames.append(memoryview(frame))
    return frames
