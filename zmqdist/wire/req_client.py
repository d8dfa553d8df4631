"""The client's side: blocking requests over REQ sockets, from any number of threads."""

import os
from collections.abc import Callable

import zmq

from zmqdist.host.descriptors import require_descriptors
from zmqdist.wire.endpoint import check_owner
from zmqdist.wire.sockets import (
    Frames,
    connect,
    has_input,
    new_socket,
    receive_frames,
    send_frames,
    shared_context,
)

_SLICE_SECONDS = 0.025
_MOST_IDLE = 16  # sockets, each of which holds four descriptors here and one on the server
_NEVER_MS = 10**9  # with -1, ZeroMQ drops a reply that came just before the connection broke

Check = Callable[[], None]
Resume = Callable[[Check], list[memoryview]]


class DisconnectedError(Exception):
    """The connection broke, so the reply will never come. The request may have been served."""


class _ReqSocket:
    """One REQ socket, and the monitor that reports when its connection breaks."""

    def __init__(self, endpoint: str, await_server: bool) -> None:
        check_owner(endpoint)
        require_descriptors()
        context = shared_context()
        self.socket = new_socket(zmq.REQ, endpoint, context)
        events = zmq.EVENT_DISCONNECTED
        if await_server:
            self.socket.reconnect_ivl, self.socket.reconnect_ivl_max = 5, 100
        else:
            events |= zmq.EVENT_CONNECT_RETRIED
            self.socket.reconnect_ivl = _NEVER_MS
        address = f"inproc://monitor-{os.urandom(8).hex()}"
        self.socket.monitor(address, events)
        self.monitor = new_socket(zmq.PAIR, address, context)
        self.monitor.rcvhwm = 0  # a full monitor would block the context's I/O thread
        self.monitor.connect(address)
        connect(self.socket, endpoint)

    def await_reply(self, check: Check) -> list[memoryview]:
        while not (reply := receive_frames(self.socket, _SLICE_SECONDS)):
            try:
                if has_input(self.monitor):
                    raise DisconnectedError
                check()
            except Exception:
                # A server may reply and end at once.
                if reply := receive_frames(self.socket, _SLICE_SECONDS):
                    break
                raise
        return reply

    def await_last_reply(self, check: Check) -> list[memoryview]:
        try:
            return self.await_reply(check)
        finally:
            self.close()

    def close(self) -> None:
        if not self.socket.closed:
            self.socket.monitor(None, 0)
        self.monitor.close()
        self.socket.close()

    def __del__(self) -> None:
        """Closes a socket that was lost because Ctrl-C interrupted its client."""
        if hasattr(self, "monitor") and self.socket.needs_closing():
            self.close()


class ReqClient:
    """Each request in flight has a socket to itself, so a slow one holds up no other.

    Requests wait for a server to appear until one has been answered. From then on, a refused
    connection means that the server has gone.
    """

    def __init__(self, endpoint: str) -> None:
        self.endpoint = endpoint
        self._idle: list[_ReqSocket] = []
        self._pid = os.getpid()
        self._answered = self._closed = False

    def take_idle(self) -> _ReqSocket | None:
        """A socket that is connected already, to pass to `request`."""
        if self._pid != os.getpid():  # a socket inherited through fork would spin for ever
            self._idle, self._pid = [], os.getpid()
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def request(
        self,
        frames: Frames,
        check: Check,
        on_giving_up: Callable[[Resume], None] | None = None,
        idle: _ReqSocket | None = None,
    ) -> list[memoryview]:
        """Send once and wait for the reply. `check` runs between waits, and raises to give up.

        If the wait ends by an exception, `on_giving_up` gets a function that goes on waiting.
        It must be called once, from any thread, because it also closes the socket.
        """
        req = idle or self.take_idle() or _ReqSocket(self.endpoint, await_server=not self._answered)
        sent = False
        try:
            send_frames(req.socket, frames)
            sent = True
            reply = req.await_reply(check)
        except BaseException:
            if on_giving_up and sent:
                on_giving_up(req.await_last_reply)
            else:
                req.close()  # which tells the server that nobody waits for this reply
            raise
        self._answered = True
        if len(self._idle) < _MOST_IDLE:
            self._idle.append(req)
        else:
            req.close()
        if self._closed:
            self.close()
        return reply

    def close(self) -> None:
        self._closed = True
        while self._pid == os.getpid():
            try:
                self._idle.pop().close()
            except IndexError:
                return

    def __del__(self) -> None:
        """For a forked child, whose new sockets nobody else knows of."""
        if self._idle and self._idle[-1].socket.needs_closing():
            self.close()
