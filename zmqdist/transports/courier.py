"""The zmq transport: payloads as ZeroMQ frames, reduced with numpy. Plain on purpose."""

import struct
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np

from zmqdist.tensors import Array
from zmqdist.transports.reduce_op import ReduceOp, combine
from zmqdist.transports.table import ZMQ_CHUNK
from zmqdist.wire.dealer import Dealer
from zmqdist.wire.router import Router

COLLECTIVE, MESSAGE = 0, 1  # the channels; each keeps its own order
_LABEL = struct.Struct("BB")
_SLICE = 0.005  # short, because a collective and a receive may take turns at the socket


class Courier:
    def __init__(self, rank: int, endpoints: list[str]) -> None:
        self._rank, self._endpoints = rank, endpoints
        self._router: Router | None = Router(endpoints[rank])
        self._dealers: dict[int, Dealer] = {}
        self._inbox: defaultdict[bytes, deque[memoryview]] = defaultdict(deque)
        self._sending, self._receiving = threading.Lock(), threading.Lock()

    def send(self, channel: int, to: int, payload: Any) -> None:
        with self._sending:
            if self._router is None:
                return
            if to not in self._dealers:
                self._dealers[to] = Dealer(self._endpoints[to], self._router.context)
            self._dealers[to].send(_LABEL.pack(channel, self._rank), [payload])

    def receive(self, channel: int, source: int) -> Array | None:
        """The next payload from that rank, or None if none comes in a few milliseconds."""
        queue = self._inbox[_LABEL.pack(channel, source)]
        if not queue and self._receiving.acquire(timeout=_SLICE):
            try:
                while not queue and self._router and (message := self._router.receive(_SLICE)):
                    self._inbox[bytes(message.envelope[1])].append(message.body[0])
            finally:
                self._receiving.release()
        return np.frombuffer(queue.popleft(), np.uint8) if queue else None

    def carry(
        self,
        sends: list[Array],
        receives: list[Array],
        largest: int,
        reduction: tuple[ReduceOp, np.dtype[Any]] | None,
        check: Callable[[int, float], float],
        next_round: Callable[[], object],
    ) -> None:
        """Run a collective's plan. A round after each chunk bounds memory, and confirms it."""
        for offset in range(0, largest, ZMQ_CHUNK):
            span = slice(offset, offset + ZMQ_CHUNK)
            for to, piece in enumerate(sends):
                if to != self._rank and len(piece[span]):
                    self.send(COLLECTIVE, to, piece[span])
            own = sends[self._rank][span]
            if reduction is None:
                for source, piece in enumerate(receives):
                    if len(piece[span]):
                        piece[span] = self._chunk_from(source, own, check)
            elif len(target := receives[self._rank][span]):
                chunks = [self._chunk_from(source, own, check) for source in range(len(sends))]
                target[:] = combine(*reduction, chunks)
            next_round()

    def close(self, flush: bool) -> None:
        with self._sending, self._receiving:
            for dealer in self._dealers.values():
                dealer.close(flush)
            if self._router:
                self._router.close()
            self._router = None

    def _chunk_from(self, source: int, own: Array, check: Callable[[int, float], float]) -> Array:
        if source == self._rank:
            return own
        start = check_at = time.monotonic()
        while (chunk := self.receive(COLLECTIVE, source)) is None:
            if (now := time.monotonic()) >= check_at:
                check_at = now + check(source, now - start)
        return chunk
