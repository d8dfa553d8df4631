"""One rank's connection to the others of its group: the parts, and the hooks that join them."""

from __future__ import annotations

import threading
import time
from typing import Any

import numpy as np

from zmqdist.collectives.mismatch import describe_call, mismatch
from zmqdist.collectives.post import Post
from zmqdist.collectives.turns import Turns
from zmqdist.collectives.watch import Watch
from zmqdist.errors import MismatchError
from zmqdist.host.lifetime import ending_by_exception
from zmqdist.tensors import Array
from zmqdist.transports.courier import Courier
from zmqdist.transports.memory import Memory
from zmqdist.transports.reduce_op import ReduceOp
from zmqdist.transports.streams import Streams

_PARTING_SECONDS = 0.5  # for work in flight, when a script ends without waiting for it
_HEAD_START_SECONDS = 0.25


class Link:
    def __init__(
        self, memory: Memory, watch: Watch, courier: Courier | None, first_round: int
    ) -> None:
        self.sizes = memory.sizes
        self.watch = watch
        self._head_start = 0.0
        self.exchange = memory.exchange(self, first_round)
        self.turns = Turns(self.exchange)
        self.post = Post(Streams(memory, courier), watch)
        self._memory, self._courier = memory, courier
        watch.begin(self.exchange, self.post.rings)

    def call(self, operation: str, *arguments: Any) -> None:
        """Run a collective on contiguous arrays that fit together, in this thread's turn."""
        if not getattr(self.exchange, operation)(*arguments):
            self.watch.raise_if_failed()
            raise AssertionError(f"the C core declined {operation}")

    def swap_bytes(self, operation: str, blob: bytes) -> list[bytes]:
        """Every rank's blob, each up to a mailbox long. It must be this thread's turn."""
        blobs = self.exchange.all_gather_bytes(operation, blob)
        if blobs is None:
            self.watch.raise_if_failed()
            raise AssertionError(f"the C core declined {operation}")
        return blobs

    def overdue(self, operation: str, seconds: float) -> Exception:
        return self.watch.timeout(operation, seconds, self.exchange.missing())

    def drain(self, seconds: float | None) -> None:
        self.turns.drain(seconds)
        self.post.flush(self.watch.seconds if seconds is None else seconds)

    def close(self) -> None:
        if not ending_by_exception():
            self.drain(_PARTING_SECONDS)
        healthy = not self.exchange.closed
        self.watch.leave()
        self.post.close()
        while self.exchange.runner != threading.get_ident() and not self.exchange.release():
            time.sleep(0.001)  # a call on another thread notices at its next check
        self.turns.drain(_PARTING_SECONDS)
        if self._courier:
            self._courier.close(flush=healthy)
        self._memory.close()

    # The exchange's hooks

    def check(self, waited: float) -> float:
        return self.watch.check(self._what(), waited - self._head_start, self.exchange.missing)

    def explain(self, arguments: tuple[Any, ...]) -> MismatchError:
        descriptions = self.exchange.swap(describe_call(self.exchange.operation, arguments))
        return mismatch(f"{self._what()} on {self.watch.title}", self.watch.names, descriptions)

    def carry(
        self, sends: list[Array], receives: list[Array], largest: int, dtype: np.dtype[Any], op: int
    ) -> None:
        assert self._courier
        self._courier.carry(
            sends,
            receives,
            largest,
            None if op < 0 else (ReduceOp(op), dtype),
            check=lambda source, waited: self.watch.check(self._what(), waited, lambda: [source]),
            next_round=self._confirm_chunk,
        )

    def _confirm_chunk(self) -> None:
        """A rank missing here may itself wait for a chunk. It times out first, and says whose."""
        self._head_start = _HEAD_START_SECONDS
        try:
            self.exchange.swap(b"")
        finally:
            self._head_start = 0.0

    def _what(self) -> str:
        return f"{self.exchange.operation} #{self.exchange.started}"
