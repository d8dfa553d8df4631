"""Requests that wait on the server for a key to change or for their time to run out."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from zmqdist.errors import DistStoreError
from zmqdist.store.protocol import Request
from zmqdist.wire.router import Message, Origin

_MOST_PER_CONNECTION = 256


@dataclass(eq=False)
class Parked:
    message: Message
    origin: Origin
    request: Request
    deadline: float
    key: str | None = None  # what it waits for now

    def __lt__(self, other: "Parked") -> bool:
        return self.deadline < other.deadline


class Parking:
    def __init__(self) -> None:
        self._by_key: dict[str, dict[Parked, None]] = {}
        self._by_deadline: list[Parked] = []  # a heap; answered entries linger until compaction
        self._per_connection: Counter[bytes] = Counter()
        self._compact_at = 64

    def admit(self, parked: Parked) -> None:
        """Start to keep a request; `wait_for` follows, and in the end `dismiss`."""
        if self._per_connection[parked.message.sender] >= _MOST_PER_CONNECTION:
            raise DistStoreError(
                f"more than {_MOST_PER_CONNECTION} blocked requests on a connection"
            )
        self._per_connection[parked.message.sender] += 1
        if len(self._by_deadline) >= self._compact_at:
            self._compact()
        heapq.heappush(self._by_deadline, parked)

    def wait_for(self, parked: Parked, key: str) -> None:
        if key != parked.key:
            self._forget_key(parked)
            parked.key = key
            self._by_key.setdefault(key, {})[parked] = None

    def dismiss(self, parked: Parked) -> None:
        self._forget_key(parked)
        sender = parked.message.sender
        self._per_connection[sender] -= 1
        if not self._per_connection[sender]:
            del self._per_connection[sender]

    def waiting_for(self, key: str) -> list[Parked]:
        """In order of arrival."""
        return list(self._by_key.get(key, ()))

    def next_deadline(self) -> float:
        return self._by_deadline[0].deadline if self._by_deadline else math.inf

    def overdue(self, now: float) -> Iterator[Parked]:
        while self.next_deadline() <= now:
            parked = heapq.heappop(self._by_deadline)
            if parked.key is not None:
                yield parked

    def drop_abandoned(self) -> None:
        """Dismiss the requests whose clients have gone."""
        for parked in self._by_deadline:
            if parked.key is not None and parked.origin.has_closed():
                self.dismiss(parked)
        self._compact()

    def _compact(self) -> None:
        self._by_deadline = sorted(entry for entry in self._by_deadline if entry.key is not None)
        self._compact_at = 64 + 2 * len(self._by_deadline)

    def _forget_key(self, parked: Parked) -> None:
        if parked.key is not None:
            del self._by_key[parked.key][parked]
            if not self._by_key[parked.key]:
                del self._by_key[parked.key]
            parked.key = None
