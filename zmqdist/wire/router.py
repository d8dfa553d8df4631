"""The server's side: a ROUTER that never drops a reply in silence."""

import enum
import os
from typing import Any, NamedTuple

import zmq

from zmqdist.wire.listener import Listener
from zmqdist.wire.sockets import DONT_WAIT, Frames, await_input, receive_frames, send_frames


class Origin(NamedTuple):
    """The connection that a message came on. ZeroMQ does not say when one has closed."""

    fd: int
    inode: int | None

    def has_closed(self) -> bool:
        return self.inode is None or self.inode != _inode(self.fd)


def _inode(fd: int) -> int | None:
    try:
        return os.fstat(fd).st_ino
    except OSError:
        return None


class Message(NamedTuple):
    envelope: list[memoryview]
    """The sender's identity and every frame up to the empty delimiter; a reply repeats them."""
    body: list[memoryview]

    @property
    def sender(self) -> bytes:
        return bytes(self.envelope[0])

    def origin(self) -> Origin:
        frame: Any = self.body[0].obj
        fd = frame.get(zmq.SRCFD)
        return Origin(fd, _inode(fd))


class Delivery(enum.Enum):
    SENT = enum.auto()
    FULL = enum.auto()  # the client is not reading; try again later
    GONE = enum.auto()


class Router:
    """Bound on construction. One thread at a time may use it."""

    def __init__(self, endpoint: str, *, longest_frame: int = -1, backlog: int = 1000) -> None:
        self._listener = Listener(
            endpoint, maxmsgsize=longest_frame, sndhwm=backlog, rcvhwm=backlog
        )
        self._socket, self.context = self._listener.socket, self._listener.context
        self.endpoint = self._listener.endpoint

    def receive(self, seconds: float) -> Message | None:
        if not await_input(self._socket, seconds):
            return None
        frames = receive_frames(self._socket)
        for index, frame in enumerate(frames, start=1):
            if not frame:
                return Message(frames[:index], frames[index:])
        return Message(frames[:1], frames[1:])

    def reply(self, envelope: Frames, body: Frames) -> Delivery:
        frames = [*envelope, *body]
        try:
            try:
                send_frames(self._socket, frames, DONT_WAIT)
            except zmq.Again:
                self._socket.get(zmq.EVENTS)  # makes a busy socket learn what has been read
                send_frames(self._socket, frames, DONT_WAIT)
        except zmq.Again:
            return Delivery.FULL
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            return Delivery.GONE
        return Delivery.SENT

    def close(self) -> None:
        self._listener.close()
