"""Lets many threads share a router for incoming requests and a dealer for each peer.

Any thread may send, holding that socket's lock. One thread at a time listens: it waits on the
sockets' descriptors without holding any lock, and passes each message to a handler.

ZeroMQ's descriptors signal only a change of state, and a send may consume that signal. So a sender
checks for input afterwards, and wakes the listener if there is some.

The last frame of a body is never empty. A sender that is interrupted between two frames ends its
message with an empty one, and the receiver discards that message.
"""

import contextlib
import os
import select
import threading
from collections.abc import Callable, Sequence

import zmq

from shm.reentry import Section, is_held
from zmqdist.wire.channels import UNLIMITED, Dealer, Delivery, Message, Router
from zmqdist.wire.sockets import Frames
from zmqdist.wire.waiter import Waiter

_BACKLOG = 1000  # requests in flight on a connection, beyond which a sender is refused
_BATCH = 256
_GREETING_SECONDS = 0.1

Handler = Callable[[Message], None]


class _SharedChannel:
    def __init__(self, channel: Router | Dealer) -> None:
        self.channel = channel
        self.lock = threading.Lock()
        self.open = True
        self.is_busy = False
        """Its last read gave several messages, so more are probably waiting."""


class Reactor:
    def __init__(self, endpoint: str) -> None:
        """Listen on `endpoint`, which is an ipc one."""
        self._router = Router(endpoint, receive_backlog=_BACKLOG, send_backlog=UNLIMITED)
        self.hide = self._router.hide
        self._inbound = _SharedChannel(self._router)
        self._outbound: dict[str, _SharedChannel] = {}
        self._by_fd = {self._router.fd: self._inbound}
        self._unread = {self._inbound}
        self._taking_requests = True
        self._lock = threading.RLock()  # `wake` may be called by a finalizer at any point
        self._sending = Section()
        self._closed = False
        self._wakeup = open(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC), "r+b", buffering=0)  # noqa: SIM115
        self._poller = select.epoll()
        self._waiter = Waiter(self._poller.poll)
        self._poller.register(self._wakeup, select.EPOLLIN)
        self._poller.register(self._router.fd, select.EPOLLIN)

    def connect(self, endpoints: Sequence[str], gives_up: Callable[[], bool]) -> None:
        """Connect to every peer, and wait until each has connected here. Call this first.

        ZeroMQ aborts a process that has no descriptor for a connection that comes in, so none is
        left for later. No peer may send a request until this has returned.
        """
        for endpoint in endpoints:
            dealer = Dealer(endpoint, self._router.context, _BACKLOG)
            self._outbound[endpoint] = self._by_fd[dealer.fd] = _SharedChannel(dealer)
            self._poller.register(dealer.fd, select.EPOLLIN)
            self.request(endpoint, b"greeting", [b""])
        for _ in endpoints:
            while not self._router.receive(_GREETING_SECONDS):
                if gives_up():
                    return

    def request(self, endpoint: str, label: bytes, body: Frames) -> bool:
        """False if the peer is too far behind to take it now. The reply repeats `label`."""
        return self._send(self._outbound[endpoint], [label, b""], body)

    def reply(self, envelope: Frames, body: Frames) -> bool:
        """False if the caller has gone."""
        return self._send(self._inbound, envelope, body)

    def watch(self, fd: int) -> None:
        """Have `listen` return this descriptor whenever it is readable."""
        self._poller.register(fd, select.EPOLLIN)

    def unwatch(self, fd: int) -> None:
        self._poller.unregister(fd)

    def listen(self, seconds: float, on_request: Handler | None, on_reply: Handler) -> list[int]:
        """Pass what has come to the handlers, waiting up to `seconds` for something to come.

        Without `on_request`, requests are left in their queues, which holds up their senders.
        """
        take_requests = on_request is not None
        if take_requests != self._taking_requests:
            self._taking_requests = take_requests
            self._poller.modify(self._router.fd, select.EPOLLIN if take_requests else 0)
            self._unread.add(self._inbound)
        # After a wait, the first message is served before we look for a second.
        most = _BATCH if self._unread else 1
        watched = []
        for fd, _ in self._waiter.wait(0 if self._unread else seconds):
            if shared := self._by_fd.get(fd):
                self._unread.add(shared)
            elif fd == self._wakeup.fileno():
                self._wakeup.read(8)
            else:
                watched.append(fd)
        for shared in self._unread.copy():
            self._unread.discard(shared)
            if handler := on_request if shared is self._inbound else on_reply:
                self._read(shared, most, handler)
        return watched

    def is_in_use(self) -> bool:
        """Whether this thread holds a lock, as when a signal handler has interrupted it."""
        return self._sending.is_entered() or is_held(self._lock)

    def wake(self) -> None:
        """End the current `listen`, or the next."""
        with self._lock:
            if not self._closed:
                self._wakeup.write(b"\1\0\0\0\0\0\0\0")

    def close(self) -> None:
        """Call this once no thread listens. Replies get a moment to leave; requests do not."""
        with self._lock:
            self._closed = True
        for shared in reversed(list(self._by_fd.values())):  # the router owns the context
            with shared.lock:
                shared.open = False
                shared.channel.close()
        self._poller.close()
        self._wakeup.close()

    def disown(self) -> None:
        """In a forked child, `wake` must neither wake the parent nor wait for its threads."""
        self._lock, self._closed = threading.RLock(), True

    def _send(self, shared: _SharedChannel, envelope: Frames, body: Frames) -> bool:
        with self._sending.entered(), shared.lock:
            return shared.open and self._send_whole(shared, envelope, body)

    def _send_whole(self, shared: _SharedChannel, envelope: Frames, body: Frames) -> bool:
        try:
            delivery = shared.channel.send(envelope, body)
            if shared not in self._unread:
                if shared.channel.has_input():
                    self._unread.add(shared)
                    self.wake()
            elif not shared.is_busy and not shared.channel.has_input():
                self._unread.discard(shared)  # which saves the listener a turn that finds nothing
        except BaseException:  # the next message must not be taken for the rest of this one
            with contextlib.suppress(zmq.ZMQError):
                shared.channel.send([], [b""])
            self._unread.add(shared)
            raise
        return delivery is Delivery.SENT

    def _read(self, shared: _SharedChannel, most: int, handler: Handler) -> None:
        messages: list[Message] = []
        with shared.lock:
            while shared.open and len(messages) < most and (message := shared.channel.receive()):
                messages.append(message)
        shared.is_busy = len(messages) > 1
        if len(messages) == most:
            self._unread.add(shared)
        for message in messages:
            if message.body and message.body[-1]:
                handler(message)
