"""Pairs messages with receives by source and tag. No threads and no waiting."""

from __future__ import annotations

from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from zmqdist.errors import MismatchError
from zmqdist.futures import Future
from zmqdist.tensors import Array, bytes_of, contiguous, describe
from zmqdist.transports.streams import Header, Incoming, Outgoing, Streams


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

    def accepts(self, source: int, tag: int) -> bool:
        return self.tag == tag and self.peer in (None, source)


@dataclass(eq=False)
class _Arrival:
    """A message whose header has been read. `data` is its receive's own memory, where possible."""

    source: int
    header: Header
    data: Array
    receive: Transfer | None
    in_place: bool
    whole: bool = False


class Matcher:
    def __init__(self, streams: Streams, names: tuple[int, ...], title: str) -> None:
        self.finished: list[Transfer] = []
        """For the caller to take and complete."""
        self._streams, self._names, self._title = streams, names, title
        self._sends: defaultdict[int, deque[Transfer]] = defaultdict(deque)
        self._writing: dict[int, Outgoing] = {}
        self._posted: list[Transfer] = []
        self._reading: dict[int, tuple[_Arrival, Incoming]] = {}
        self._early: defaultdict[int, deque[_Arrival]] = defaultdict(deque)  # by tag

    def add_send(self, send: Transfer) -> None:
        assert send.peer is not None
        self._sends[send.peer].append(send)

    def add_receive(self, receive: Transfer) -> None:
        early = self._early.get(receive.tag, ())
        arrival = next((a for a in early if receive.accepts(a.source, receive.tag)), None)
        if arrival is None:
            self._posted.append(receive)
            return
        self._early[receive.tag].remove(arrival)
        if not early:
            del self._early[receive.tag]
        arrival.receive, receive.peer = receive, arrival.source
        if arrival.whole:
            self._deliver(arrival)

    def withdraw(self, receive: Transfer) -> None:
        if receive in self._posted:
            self._posted.remove(receive)

    def pending(self) -> list[Transfer]:
        reading = [arrival.receive for arrival, _ in self._reading.values() if arrival.receive]
        return [
            *self._posted,
            *reading,
            *(send for queue in self._sends.values() for send in queue),
        ]

    def is_busy(self) -> bool:
        return bool(self._sends or self._posted or self._reading)

    def is_sending(self) -> bool:
        return bool(self._sends)

    def is_idle(self) -> bool:
        return not self.is_busy() and not self._early

    def awaits_courier(self) -> bool:
        return any(incoming.awaits_courier for _, incoming in self._reading.values())

    def abandon(self) -> list[Transfer]:
        pending = self.pending()
        for held in (self._sends, self._writing, self._posted, self._reading, self._early):
            held.clear()
        return pending

    def advance(self, take_all: bool = False) -> None:
        """`take_all` also reads what nobody has asked for, so that blocked senders can go on."""
        for peer in list(self._sends):
            self._advance_sends(peer)
        wanted = {receive.peer for receive in self._posted}
        everyone = take_all or None in wanted
        for source in range(len(self._names)) if everyone else wanted | self._reading.keys():
            assert source is not None
            self._advance_receives(source, take_all)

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

    def _advance_receives(self, source: int, take_all: bool) -> None:
        while source in self._reading or self._begin(source, take_all):
            arrival, incoming = self._reading[source]
            if not incoming.advance():
                return
            del self._reading[source]
            arrival.whole = True
            if arrival.receive:
                self._deliver(arrival)

    def _begin(self, source: int, take_all: bool) -> bool:
        wanted = take_all or any(receive.peer in (None, source) for receive in self._posted)
        header = self._streams.next_header(source) if wanted else None
        if header is None:
            return False
        receive = next((r for r in self._posted if r.accepts(source, header.tag)), None)
        array = receive.array if receive else None
        if array is not None and header.fits(array) and array.flags.c_contiguous:
            arrival = _Arrival(source, header, bytes_of(array), receive, in_place=True)
        else:
            arrival = _Arrival(source, header, np.empty(header.size, np.uint8), receive, False)
        if receive:
            self._posted.remove(receive)
            receive.peer = source
        else:
            self._early[header.tag].append(arrival)
        self._reading[source] = (arrival, Incoming(self._streams, source, header, arrival.data))
        return True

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
