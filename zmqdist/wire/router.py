"""The server's side: a ROUTER that never drops a reply in silence."""

import enum
import math
import os
from typing import NamedTuple

import zmq

from zmqdist.errors import DistNetworkError
from zmqdist.wire.endpoint import PathGuard, address_in_use, ipc_path
from zmqdist.wire.sockets import (
    DONT_WAIT,
    FLUSH_MS,
    Context,
    Frames,
    new_socket,
    receive_frames,
    send_frames,
)


class Message(NamedTuple):
    envelope: list[memoryview]
    """The sender's identity and every frame up to the empty delimiter; a reply repeats them."""
    body: list[memoryview]

    @property
    def sender(self) -> bytes:
        return bytes(self.envelope[0])


class Delivery(enum.Enum):
    SENT = enum.auto()
    FULL = enum.auto()  # the client is not reading; try again later
    GONE = enum.auto()


class Router:
    """Bound on construction. One thread at a time may use it."""

    def __init__(self, endpoint: str, *, longest_frame: int = -1, backlog: int = 1000) -> None:
        path = ipc_path(endpoint)
        self._guard = PathGuard(path) if path else None
        self.context = Context()  # its own, so that closing can wait for the last replies
        self._socket = new_socket(zmq.ROUTER, endpoint, self.context)
        self._socket.router_mandatory = True
        self._socket.maxmsgsize = longest_frame
        self._socket.sndhwm = self._socket.rcvhwm = backlog
        self._socket.backlog = 1024
        self._timeout_ms = -1
        try:
            self._socket.bind(endpoint)
        except zmq.ZMQError as error:
            self.close()
            if error.errno == zmq.EADDRINUSE:
                raise address_in_use(endpoint) from None
            raise DistNetworkError(f"cannot listen on {endpoint}: {error.strerror}") from None
        if path:
            os.chmod(path, 0o600)
        self.endpoint = endpoint if path else self._socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def receive(self, seconds: float) -> Message | None:
        timeout_ms = max(0, math.ceil(seconds * 1000))
        if timeout_ms != self._timeout_ms:
            self._socket.rcvtimeo = self._timeout_ms = timeout_ms
        try:
            frames = receive_frames(self._socket)
        except zmq.Again:
            return None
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
        self._socket.close(linger=FLUSH_MS)
        self.context.term()
        if self._guard:
            self._guard.release()
