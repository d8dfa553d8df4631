"""A link that records what it does. With tracing off, none of this is in any call's way."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from zmqdist.collectives.link import Link
from zmqdist.collectives.matching import Transfer
from zmqdist.trace import Trace
from zmqdist.transports.table import TRANSPORTS


class TracedLink(Link):
    def __init__(self, trace: Trace, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._trace = trace
        self._me = self.watch.names[self.watch.rank]
        self.exchange.waits()
        self.post.on_start = self._follow

    def call(self, operation: str, *arguments: Any) -> None:
        with self._recorded(operation):
            super().call(operation, *arguments)

    def swap_bytes(self, operation: str, blob: bytes) -> list[bytes]:
        with self._recorded(operation):
            return super().swap_bytes(operation, blob)

    @contextlib.contextmanager
    def _recorded(self, operation: str) -> Iterator[None]:
        before, start, error = self.exchange.carried(), time.monotonic_ns(), None
        try:
            yield
        except BaseException as raised:
            error = raised
            raise
        finally:
            details: dict[str, object] = {"group": self.watch.title}
            for transport, was, now in zip(
                TRANSPORTS, before, self.exchange.carried(), strict=True
            ):
                if now != was:
                    details |= {"transport": transport, "bytes": now[1] - was[1]}
            waited = zip(self.watch.names, self.exchange.waits(), strict=False)
            waits = {name: seconds for name, seconds in waited if seconds}
            self._trace.record(self._me, operation, start, details, waits, error)

    def _follow(self, transfer: Transfer) -> None:
        start = time.monotonic_ns()

        def record(_: object) -> None:
            arrays = transfer.results if transfer.array is None else [transfer.array]
            size = sum(array.nbytes for array in arrays)
            transport = self.sizes.transport_for(size, self.sizes.inline)
            details = {"group": self.watch.title, "tag": transfer.tag}
            details |= {"transport": transport, "bytes": size}
            peers = [] if transfer.peer is None else [self.watch.names[transfer.peer]]
            waits = dict.fromkeys(peers, (time.monotonic_ns() - start) / 1e9)
            self._trace.record(
                self._me, transfer.operation, start, details, waits, transfer.error, overlaps=True
            )

        transfer.future.add_done_callback(record)
