"""The client's side: blocking requests over REQ sockets, from any number of threads."""

import os
from collections.abc import Callable

import zmq

from zmqdist.wire.endpoint import check_owner
from zmqdist.wire.sockets import Frames, new_socket, receive_frames, send_frames

_SLICE_MS = 25


class DisconnectedError(Exception):
    """The connection broke, so the reply will never come. The request may have been served."""


class _Line:
    """One REQ socket, and the monitor that reports when its connection breaks."""

    def __init__(self, endpoint: str) -> None:
        check_owner(endpoint)
        self.socket = new_socket(zmq.REQ, endpoint)
        self.socket.req_relaxed = self.socket.req_correlate = True
        self.socket.rcvtimeo = _SLICE_MS
        self.socket.reconnect_ivl = 5
        self.socket.reconnect_ivl_max = 100
        address = f"inproc://monitor-{os.urandom(8).hex()}"
        self.socket.monitor(address, zmq.EVENT_DISCONNECTED)
        self.monitor = new_socket(zmq.PAIR, address)
        self.monitor.connect(address)
        self.socket.connect(endpoint)

    def await_reply(self, check: Callable[[], None]) -> list[memoryview]:
        while True:
            try:
                return receive_frames(self.socket)
            except zmq.Again:
                pass
            try:
                if self.monitor.poll(0):
                    raise DisconnectedError
                check()
            except Exception:
                if not self.socket.poll(0):  # a server may reply and then end at once
                    raise

    def close(self) -> None:
        self.socket.monitor(None, 0)
        self.monitor.close()
        self.socket.close()


class Requester:
    """Each request in flight has a socket to itself, so a slow one holds up no other."""

    def __init__(self, endpoint: str) -> None:
        self.endpoint = endpoint
        self._idle: list[_Line] = []
        self._pid = os.getpid()
        self._closed = False

    def request(self, frames: Frames, check: Callable[[], None]) -> list[memoryview]:
        """Send once and wait for the reply. `check` runs between waits, and raises to give up."""
        if self._pid != os.getpid():  # a socket inherited through fork would spin for ever
            self._idle, self._pid = [], os.getpid()
        try:
            line = self._idle.pop()
        except IndexError:
            line = _Line(self.endpoint)
        try:
            send_frames(line.socket, frames)
            reply = line.await_reply(check)
        except BaseException:
            line.close()  # which tells the server that nobody waits for this reply
            raise
        self._idle.append(line)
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
