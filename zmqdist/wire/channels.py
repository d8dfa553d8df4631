"""ROUTER and DEALER sockets that never block a sender, and never drop a message in silence."""

import enum
import os
from typing import Any, NamedTuple

import msgspec
import zmq

from zmqdist.host.descriptors import require_descriptors
from zmqdist.wire.endpoint import check_owner
from zmqdist.wire.listener import Listener
from zmqdist.wire.sockets import (
    DONT_WAIT,
    FLUSH_MS,
    Context,
    Frames,
    Socket,
    connect,
    has_input,
    new_socket,
    receive_frames,
    send_frames,
)

UNLIMITED = 0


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


class Message(msgspec.Struct):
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
    FULL = enum.auto()  # the other end is not reading; try again later
    GONE = enum.auto()


class Channel:
    """A socket whose messages have an envelope and a body. One thread at a time may use it."""

    def __init__(self, socket: Socket) -> None:
        self._socket = socket
        self.fd = int(socket.fd)
        """Becomes readable when the socket's state changes, not for as long as it has input."""

    def send(self, envelope: Frames, body: Frames) -> Delivery:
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

    def receive(self, seconds: float = 0) -> Message | None:
        """The next message, or None if none comes within `seconds`."""
        frames = receive_frames(self._socket, seconds)
        if frames is None:
            return None
        for body_at, frame in enumerate(frames, 1):
            if not frame:
                return Message(frames[:body_at], frames[body_at:])
        return Message(frames[:1], frames[1:])

    def has_input(self) -> bool:
        return has_input(self._socket)


class Router(Channel):
    """A server's socket, bound on construction. To reply, `send` with the request's envelope.

    The backlogs are the messages that may queue up on each connection, in each direction.
    """

    def __init__(
        self,
        endpoint: str,
        *,
        longest_frame: int = -1,
        receive_backlog: int = 1000,
        send_backlog: int = 1000,
    ) -> None:
        self._listener = Listener(
            endpoint, maxmsgsize=longest_frame, sndhwm=send_backlog, rcvhwm=receive_backlog
        )
        super().__init__(self._listener.socket)
        self.context, self.endpoint = self._listener.context, self._listener.endpoint
        self.hide = self._listener.hide

    def close(self) -> None:
        self._listener.close()


class Dealer(Channel):
    """A client's socket that sends without waiting for replies.

    Its envelope ends with an empty frame, as a REQ socket's does, so one router serves both.
    """

    def __init__(self, endpoint: str, context: Context, send_backlog: int = UNLIMITED) -> None:
        check_owner(endpoint)
        require_descriptors()
        socket = new_socket(zmq.DEALER, endpoint, context)
        socket.sndhwm, socket.rcvhwm = send_backlog, UNLIMITED
        connect(socket, endpoint)
        super().__init__(socket)

    def close(self, flush: bool = False) -> None:
        self._socket.close(linger=FLUSH_MS if flush else 0)
