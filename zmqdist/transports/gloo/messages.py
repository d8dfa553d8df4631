"""Sends and receives through gloo, which checks neither their dtype nor their size.

So every message has a header, and a listener thread for each peer takes in whatever that peer sends
and hands it to the engine, which matches it. One more thread for each peer sends in order.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import numpy as np

from shm.core import Engine, Request
from shm.requests import Message
from zmqdist.base.arrays import Array, bytes_of
from zmqdist.host.threads import Daemon
from zmqdist.transports.gloo.connection import Connection, GlooError

_HEADER = np.dtype([("tag", "<i8"), ("dtype", "<u8"), ("item_size", "<u8"), ("size", "<u8")])
_Sends = SimpleQueue[tuple[Request, Array, Array] | None]
"""Each request with its header and payload, and None once the connection has closed."""


class GlooMessages:
    """`on_disconnect` is given each rank whose connection closes, after its last message."""

    def __init__(
        self, connection: Connection, engine: Engine[Any], on_disconnect: Callable[[int], object]
    ) -> None:
        self._connection, self._engine, self._on_disconnect = connection, engine, on_disconnect
        self._lock = threading.RLock()
        self._listeners: dict[int, threading.Thread] = {}
        self._senders: dict[int, tuple[threading.Thread, _Sends]] = {}

    def listen(self) -> None:
        """Start the listeners, unless they are running. A group without messages has none."""
        with self._lock:
            for peer in range(self._connection.size):
                if peer != self._connection.rank and peer not in self._listeners:
                    self._listeners[peer] = _start(self._take_in, peer)

    def send(self, request: Request, send: Message, payload: Array) -> None:
        assert send.peer is not None
        if send.peer == self._connection.rank:
            self._engine.inject(send.peer, send.tag, send.dtype, send.item_size, payload)
            self._engine.deliver(request)
            return
        header = np.array([(send.tag, send.dtype, send.item_size, send.size)], _HEADER)
        with self._lock:
            if send.peer not in self._senders:
                sends: _Sends = SimpleQueue()
                self._senders[send.peer] = _start(self._send_all, send.peer, sends), sends
            # From a copy, because gloo cannot be made to let go of it if the send is aborted.
            self._senders[send.peer][1].put((request, header, payload.copy()))

    def join(self) -> None:
        """After the connection has closed."""
        for sender, sends in self._senders.values():
            sends.put(None)
            sender.join()
        for listener in self._listeners.values():
            if listener is not threading.current_thread():
                listener.join()

    def _send_all(self, peer: int, sends: _Sends) -> None:
        while send := sends.get():
            self._send(peer, *send)
            del send  # an idle thread must not hold the arrays

    def _send(self, peer: int, request: Request, header: Array, payload: Array) -> None:
        with contextlib.suppress(GlooError):  # the peer's listener reports that
            self._connection.send(bytes_of(header), peer)
            if len(payload):
                self._connection.send(payload, peer)
            self._engine.deliver(request)

    def _take_in(self, peer: int) -> None:
        header = np.zeros(1, _HEADER)
        try:
            with contextlib.suppress(GlooError):
                while True:
                    self._connection.receive(bytes_of(header), peer)
                    tag, dtype, item_size, size = header.item()
                    payload = np.empty(size, np.uint8)
                    if size:
                        self._connection.receive(payload, peer)
                    self._engine.inject(peer, tag, dtype, item_size, payload)
        finally:
            self._on_disconnect(peer)


def _start(function: Callable[..., None], *arguments: object) -> threading.Thread:
    """As a daemon, or a peer that never listens would keep this process from exiting."""
    thread = Daemon("zmqdist-gloo", lambda: function(*arguments))
    thread.start()
    return thread
