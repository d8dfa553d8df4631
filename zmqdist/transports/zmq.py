"""The zmq transport: payloads travel as ZeroMQ frames.

It is used only below the threshold or without shared memory, so it is kept simple and is not tuned.
"""

import struct
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np

from shm.reentry import is_held
from zmqdist.base import clock
from zmqdist.base.arrays import Array
from zmqdist.errors import DistBackendError
from zmqdist.transports.tuning import ZMQ_CHUNK
from zmqdist.wire.channels import Dealer, Router
from zmqdist.wire.endpoint import check_not_removed

Check = Callable[[int, float], None]
"""Given a source and the seconds waited for it, raises if the wait is hopeless."""

_LABEL = struct.Struct("<Hi")  # the sender, and a message's serial number
_COLLECTIVE = -1  # in place of a serial number: these payloads are taken in order
_SLICE_SECONDS = 0.005  # short, because a collective and a receive may take turns at the socket


class ZmqTransport:
    def __init__(self, rank: int, endpoints: list[str]) -> None:
        self._rank, self._endpoints = rank, endpoints
        self._router: Router | None = Router(endpoints[rank])
        self._dealers: dict[int, Dealer] = {}
        self._inbox: defaultdict[bytes, deque[memoryview]] = defaultdict(deque)
        self._sending, self._receiving = threading.RLock(), threading.RLock()
        self._flush_on_close: bool | None = None

    def send_message(self, to: int, serial: int, payload: Array) -> None:
        self._using(self._sending, self._send, to, serial, payload)

    def receive_message(self, source: int, serial: int, check: Check) -> Array:
        label, start = _LABEL.pack(source, serial), clock.monotonic()
        while (payload := self._using(self._receiving, self._take, label)) is None:
            check(source, clock.monotonic() - start)
        return np.frombuffer(payload, np.uint8)

    def carry(
        self,
        sends: list[Array],
        receives: list[Array],
        largest: int,
        reducer: Callable[[Array, list[Array]], None] | None,
        check: Check,
        next_round: Callable[[], object],
    ) -> None:
        """Run a collective's plan. A round after each chunk keeps senders from running ahead."""

        def chunk_from(source: int, span: slice) -> Array:
            if source == self._rank:
                return sends[source][span]
            return self.receive_message(source, _COLLECTIVE, check)

        for offset in range(0, largest, ZMQ_CHUNK):
            span = slice(offset, offset + ZMQ_CHUNK)
            for to, piece in enumerate(sends):
                if to != self._rank and len(piece[span]):
                    self.send_message(to, _COLLECTIVE, piece[span])
            if reducer is None:
                for source, piece in enumerate(receives):
                    if len(piece[span]):
                        piece[span] = chunk_from(source, span)
            elif len(target := receives[self._rank][span]):
                reducer(target, [chunk_from(r, span) for r in range(len(sends))])
            next_round()

    def refuse_if_nested(self) -> None:
        """A signal handler or a finalizer may run while its thread is using a socket."""
        if self._is_in_use():
            raise DistBackendError("ZeroMQ is in use by the call that this one has interrupted")

    def close(self, flush: bool) -> None:
        """If this thread was interrupted while using a socket, that use closes it afterwards."""
        self._flush_on_close = flush
        if self._is_in_use():
            return
        with self._sending, self._receiving:
            router, self._router = self._router, None
            while self._dealers:
                self._dealers.popitem()[1].close(flush)
            if router:
                router.close()

    def _is_in_use(self) -> bool:
        return is_held(self._sending) or is_held(self._receiving)

    def _using(self, lock: Any, action: Callable[..., Any], *arguments: Any) -> Any:
        self.refuse_if_nested()
        try:
            with lock:
                return action(*arguments)
        finally:
            if self._flush_on_close is not None:
                self.close(self._flush_on_close)

    def _send(self, to: int, serial: int, payload: Array) -> None:
        if self._router is None:
            return
        if to not in self._dealers:
            check_not_removed(self._endpoints[to])
            self._dealers[to] = Dealer(self._endpoints[to], self._router.context)
        self._dealers[to].send([_LABEL.pack(self._rank, serial), b""], [payload.data])

    def _take(self, label: bytes) -> memoryview | None:
        """The next payload with that label, or None if none comes in a few milliseconds."""
        while label not in self._inbox:
            if not (self._router and (message := self._router.receive(_SLICE_SECONDS))):
                return None
            self._inbox[bytes(message.envelope[1])].append(message.body[0])
        payload = self._inbox[label].popleft()
        if not self._inbox[label]:
            del self._inbox[label]
        return payload
