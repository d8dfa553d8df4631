"""A ROUTER for requests that come in and a DEALER for each peer, shared by many threads.

Any thread may send. One at a time listens, on the sockets' descriptors and without their locks.
Those descriptors signal only changes, and a send may swallow the signal. So a sender looks for
input afterwards, and wakes the listener if there is some.

A body's last frame is never empty. An empty one ends a message that Ctrl-C has torn.
"""

import contextlib
import os
import select
import threading
from collections.abc import Callable

import zmq

from zmqdist.host.descriptors import require_descriptors
from zmqdist.host.threads import is_held
from zmqdist.wire.endpoint import check_owner
from zmqdist.wire.listener import Listener
from zmqdist.wire.sockets import (
    DONT_WAIT,
    Frames,
    Socket,
    has_input,
    new_socket,
    receive_frames,
    send_frames,
)

_BACKLOG = 1000  # requests in flight on a connection, beyond which a sender is refused
_BATCH = 256
_EMPTY = memoryview(b"")

Handler = Callable[[list[memoryview], list[memoryview]], None]
"""Takes a message's envelope, up to its empty frame, and its body."""


class _ThisThread(threading.local):
    sending = False


class _Port:
    def __init__(self, socket: Socket, handler: Handler) -> None:
        self.socket, self.handler = socket, handler
        self.fd = int(socket.fd)
        self.lock = threading.Lock()
        self.open = True


class Reactor:
    def __init__(self, endpoint: str, on_request: Handler, on_reply: Handler) -> None:
        """`endpoint` is an ipc one."""
        self._listener = Listener(endpoint, sndhwm=0, rcvhwm=_BACKLOG)  # a reply is never refused
        self._on_reply = on_reply
        self._inbound = _Port(self._listener.socket, on_request)
        self._outbound: dict[str, _Port] = {}
        self._by_fd = {self._inbound.fd: self._inbound}
        self._unread = {self._inbound}
        self._taking_requests = True
        self._lock = threading.RLock()  # `wake` may be called by a finalizer at any point
        self._this_thread = _ThisThread()
        self._closed = False
        self._alarm = open(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC), "r+b", buffering=0)  # noqa: SIM115
        self._poller = select.epoll()
        self._poller.register(self._alarm, select.EPOLLIN)
        self._poller.register(self._inbound.fd, select.EPOLLIN)

    def request(self, endpoint: str, label: bytes, body: Frames) -> bool:
        """False if the peer is too far behind to take it now. The reply repeats `label`."""
        port = self._outbound.get(endpoint) or self._connect(endpoint)
        return port is not None and self._send(port, [label, b"", *body])

    def reply(self, envelope: Frames, body: Frames) -> bool:
        """False if the caller has gone."""
        return self._send(self._inbound, [*envelope, *body])

    def listen(self, seconds: float, take_requests: bool) -> None:
        """Pass what has come to the handlers, waiting up to `seconds` for something to come."""
        if take_requests != self._taking_requests:
            self._taking_requests = take_requests
            self._poller.modify(self._inbound.fd, select.EPOLLIN if take_requests else 0)
            self._unread.add(self._inbound)
        # After a wait, the first message is served before we look for a second.
        most = _BATCH if self._unread else 1
        for fd, _ in self._poller.poll(0 if self._unread else seconds):
            if port := self._by_fd.get(fd):
                self._unread.add(port)
            else:
                self._alarm.read(8)
        for port in self._unread.copy():
            self._unread.discard(port)
            if take_requests or port is not self._inbound:
                self._read(port, most)

    def is_in_use(self) -> bool:
        """Whether this thread holds a lock, as when a signal handler has interrupted it."""
        return self._this_thread.sending or is_held(self._lock)

    def wake(self) -> None:
        """End the current `listen`, or the next."""
        with self._lock:
            if not self._closed:
                self._alarm.write(b"\1\0\0\0\0\0\0\0")

    def close(self) -> None:
        """Once nobody listens. Replies get a moment to leave; requests do not."""
        with self._lock:
            self._closed = True
        for port in list(self._by_fd.values()):
            with port.lock:
                port.open = False
                if port is not self._inbound:
                    port.socket.close()
        self._listener.close()
        self._poller.close()
        self._alarm.close()

    def _connect(self, endpoint: str) -> _Port | None:
        with self._lock:
            if endpoint not in self._outbound and not self._closed:
                check_owner(endpoint)
                require_descriptors()
                socket = new_socket(zmq.DEALER, endpoint, self._listener.context)
                socket.sndhwm, socket.rcvhwm = _BACKLOG, 0
                socket.connect(endpoint)
                port = _Port(socket, self._on_reply)
                self._by_fd[port.fd] = port
                self._poller.register(port.fd, select.EPOLLIN)
                self._outbound[endpoint] = port
            return self._outbound.get(endpoint)

    def _send(self, port: _Port, frames: Frames) -> bool:
        try:
            self._this_thread.sending = True
            with port.lock:
                return port.open and self._send_whole(port, frames)
        finally:
            self._this_thread.sending = False

    def _send_whole(self, port: _Port, frames: Frames) -> bool:
        try:
            try:
                send_frames(port.socket, frames, DONT_WAIT)
                sent = True
            except zmq.ZMQError as error:
                if error.errno not in (zmq.EAGAIN, zmq.EHOSTUNREACH):
                    raise
                sent = False
            if port not in self._unread and has_input(port.socket):
                self._unread.add(port)
                self.wake()
        except BaseException:  # or the next message would be taken for the rest of this one
            with contextlib.suppress(zmq.ZMQError):
                send_frames(port.socket, [b""], DONT_WAIT)
            self._unread.add(port)
            raise
        return sent

    def _read(self, port: _Port, most: int) -> None:
        messages: list[list[memoryview]] = []
        with port.lock:
            try:
                while port.open and len(messages) < most:
                    messages.append(receive_frames(port.socket, DONT_WAIT))
            except zmq.Again:
                pass
        if len(messages) == most:
            self._unread.add(port)
        for frames in messages:
            if frames[-1]:
                body_at = frames.index(_EMPTY) + 1 if _EMPTY in frames else len(frames)
                port.handler(frames[:body_at], frames[body_at:])
