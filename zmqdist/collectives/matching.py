"""Pairs messages with receives by source and tag. No threads and no waiting."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from zmqdist.errors import MismatchError
from zmqdist.futures import Future
from zmqdist.tensors import Array, bytes_of, contiguous, describe
from zmqdist.transports.streams import Header, Incoming, Outgoing, Streams
from zmqdist.units import MIB

INTAKE = 16 * MIB
"""A blocked sender stops taking in a rank's messages once it holds this much of them."""
_BOOKKEEPING = 512  # what a held message costs beside its payload


@dataclass(eq=False)
class Transfer:
    """A send or a receive. `peer` is None for a receive from anybody, until one has been found."""

    operation: str
    peer: int | None
    tag: int
    array: Array | None
    """None for a receive that takes bytes of any length."""
    results: list[Any]
    future: Future[list[Any]] = field(default_factory=Future)
    error: Exception | None = None

    def source(self) -> int:
        if self.operation == "send" or self.peer is None:
            raise ValueError("only a receive that has completed has a source rank")
        return self.peer

    def accepts(self, source: int) -> bool:
        return self.peer in (None, source)


@dataclass(eq=False)
class _Arrival:
    """A message whose header has been read. `data` is its receive's own memory, where possible."""

    source: int
    header: Header
    data: Array
    receive: Transfer | None = None
    in_place: bool = False
    whole: bool = False


class Matcher:
    def __init__(self, streams: Streams, names: tuple[int, ...], title: str) -> None:
        self.finished: deque[Transfer] = deque()
        """For the caller to take and complete."""
        self._streams, self._names, self._title = streams, names, title
        self._sends: defaultdict[int, deque[Transfer]] = defaultdict(deque)
        self._writing: dict[int, Outgoing] = {}
        self._posted: defaultdict[int, deque[Transfer]] = defaultdict(deque)  # by tag
        self._wanted: dict[int | None, int] = {}  # how many of those name each source
        self._reading: dict[int, tuple[_Arrival, Incoming]] = {}
        self._early: defaultdict[int, deque[_Arrival]] = defaultdict(deque)  # by tag
        self._held: Counter[int] = Counter()  # the bytes of those, by source
        self._last_source = -1

    def add_send(self, send: Transfer) -> None:
        assert send.peer is not None
        self._sends[send.peer].append(send)

    def add_receive(self, receive: Transfer) -> None:
        early = self._early.get(receive.tag, ())
        arrival = next((a for a in early if receive.accepts(a.source)), None)
        if arrival is None:
            self._posted[receive.tag].append(receive)
            self._wanted[receive.peer] = self._wanted.get(receive.peer, 0) + 1
            return
        _remove(self._early, receive.tag, arrival)
        self._held[arrival.source] -= arrival.header.size + _BOOKKEEPING
        arrival.receive, receive.peer = receive, arrival.source
        if arrival.whole:
            self._deliver(arrival)

    def withdraw(self, transfer: Transfer) -> None:
        """Never touch its array again. A message that has begun to move stays whole."""
        peer = transfer.peer
        if transfer in self._posted.get(transfer.tag, ()):
            self._unpost(transfer)
        elif peer is None:
            return
        elif peer in self._writing and self._sends[peer][0] is transfer:
            self._writing[peer].let_go()
        elif peer in self._sends and transfer in self._sends[peer]:
            _remove(self._sends, peer, transfer)
        elif peer in self._reading and self._reading[peer][0].receive is transfer:
            arrival, incoming = self._reading[peer]
            arrival.data, arrival.receive, arrival.in_place = incoming.let_go(), None, False
            self._assign(arrival, self._receive_for(arrival.source, transfer.tag))

    def pending(self) -> list[Transfer]:
        reading = [arrival.receive for arrival, _ in self._reading.values() if arrival.receive]
        queues = (*self._posted.values(), *self._sends.values())
        return [*reading, *(transfer for queue in queues for transfer in queue)]

    def is_busy(self) -> bool:
        return bool(self._sends or self._posted or self._reading)

    def is_sending(self) -> bool:
        return bool(self._sends)

    def is_holding(self) -> bool:
        return bool(self._early)

    def is_idle(self) -> bool:
        return not self.is_busy() and not self._early

    def awaiting_courier(self) -> list[int]:
        """The sources whose header has come, but whose payload is still inside ZeroMQ."""
        return [rank for rank, (_, incoming) in self._reading.items() if incoming.awaits_courier]

    def abandon(self) -> list[Transfer]:
        pending = self.pending()
        for table in (self._sends, self._writing, self._posted, self._reading, self._early):
            table.clear()
        self._wanted.clear()
        self._held.clear()
        return pending

    def advance(self, intake: float = 0) -> None:
        """While sends are stuck, also take in up to `intake` unasked bytes from each rank."""
        for peer in list(self._sends):
            self._advance_sends(peer)
        intake = intake if self._sends else 0
        sources: Iterable[int | None] = self._wanted.keys() | self._reading.keys()
        if intake or None in self._wanted:
            # In rotation, or one busy sender would keep a receive from anybody to itself.
            size, first = len(self._names), self._last_source + 1
            sources = [(first + step) % size for step in range(size)]
        for source in sources:
            assert source is not None
            self._advance_receives(source, intake)

    def _advance_sends(self, peer: int) -> None:
        queue = self._sends[peer]
        while queue:
            if peer not in self._writing:
                send = queue[0]
                assert send.array is not None
                self._writing[peer] = Outgoing(
                    self._streams, peer, send.tag, contiguous(send.array)
                )
            if not self._writing[peer].advance():
                return
            del self._writing[peer]
            self.finished.append(queue.popleft())
        del self._sends[peer]

    def _advance_receives(self, source: int, intake: float) -> None:
        while source in self._reading or self._begin(source, intake):
            arrival, incoming = self._reading[source]
            if not incoming.advance():
                return
            del self._reading[source]
            arrival.whole = True
            if arrival.receive:
                self._deliver(arrival)

    def _begin(self, source: int, intake: float) -> bool:
        wanted = source in self._wanted or None in self._wanted or self._held[source] < intake
        header = self._streams.next_header(source) if wanted else None
        if header is None:
            return False
        receive = self._receive_for(source, header.tag)
        array = receive.array if receive else None
        if array is not None and header.fits(array) and array.flags.c_contiguous:
            arrival = _Arrival(source, header, bytes_of(array), in_place=True)
        else:
            arrival = _Arrival(source, header, np.empty(header.size, np.uint8))
        self._assign(arrival, receive)
        self._reading[source] = (arrival, Incoming(self._streams, source, header, arrival.data))
        return True

    def _receive_for(self, source: int, tag: int) -> Transfer | None:
        return next((r for r in self._posted.get(tag, ()) if r.accepts(source)), None)

    def _assign(self, arrival: _Arrival, receive: Transfer | None) -> None:
        """Give it to that receive, or hold it for a later one."""
        source, header = arrival.source, arrival.header
        if receive:
            self._unpost(receive)
            arrival.receive, receive.peer, self._last_source = receive, source, source
        else:
            self._early[header.tag].append(arrival)
            self._held[source] += header.size + _BOOKKEEPING

    def _unpost(self, receive: Transfer) -> None:
        _remove(self._posted, receive.tag, receive)
        if others := self._wanted.pop(receive.peer) - 1:
            self._wanted[receive.peer] = others

    def _deliver(self, arrival: _Arrival) -> None:
        receive = arrival.receive
        assert receive
        if receive.array is None:
            receive.results = [arrival.data]
        elif not arrival.header.fits(receive.array):
            receive.error = MismatchError(
                f"recv on {self._title}: rank {self._names[arrival.source]} sent "
                f"{arrival.header.describe()} with tag {receive.tag}, but rank "
                f"{self._names[self._streams.rank]} expected {describe(receive.array)}"
            )
        elif not arrival.in_place:
            receive.array[...] = np.ndarray(receive.array.shape, receive.array.dtype, arrival.data)
        self.finished.append(receive)


def _remove(queues: dict[int, deque[Any]], key: int, entry: object) -> None:
    queues[key].remove(entry)
    if not queues[key]:
        del queues[key]
