"""Requests that wait on the server for a key to change or for their time to run out."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator

import msgspec

from zmqdist.errors import DistStoreError
from zmqdist.store.protocol import Request
from zmqdist.wire.channels import Message, Origin

_MOST_PER_CONNECTION = 256


class PendingRequest(msgspec.Struct, eq=False):
    message: Message
    origin: Origin
    request: Request
    deadline: float
    key: str | None = None  # what it waits for now

    def __lt__(self, other: "PendingRequest") -> bool:
        return self.deadline < other.deadline


class PendingRequests:
    def __init__(self) -> None:
        self._by_key: dict[str, dict[PendingRequest, None]] = {}
        self._by_deadline: list[PendingRequest] = []
        """A heap, which is cleared of answered requests now and then."""
        self._per_connection: Counter[bytes] = Counter()
        self._compact_at = 64

    def add(self, pending: PendingRequest) -> None:
        """Start to hold a request. Call `wait_for` next, and `remove` once it is answered."""
        if self._per_connection[pending.message.sender] >= _MOST_PER_CONNECTION:
            raise DistStoreError(
                f"more than {_MOST_PER_CONNECTION} blocked requests on a connection"
            )
        self._per_connection[pending.message.sender] += 1
        if len(self._by_deadline) >= self._compact_at:
            self._compact()
        heapq.heappush(self._by_deadline, pending)

    def wait_for(self, pending: PendingRequest, key: str) -> None:
        if key != pending.key:
            self._forget_key(pending)
            pending.key = key
            self._by_key.setdefault(key, {})[pending] = None

    def remove(self, pending: PendingRequest) -> None:
        self._forget_key(pending)
        sender = pending.message.sender
        self._per_connection[sender] -= 1
        if not self._per_connection[sender]:
            del self._per_connection[sender]

    def waiting_for(self, key: str) -> list[PendingRequest]:
        """The requests that wait for this key, in order of arrival."""
        return list(self._by_key.get(key, ()))

    def next_deadline(self) -> float:
        return self._by_deadline[0].deadline if self._by_deadline else math.inf

    def overdue(self, now: float) -> Iterator[PendingRequest]:
        while self.next_deadline() <= now:
            pending = heapq.heappop(self._by_deadline)
            if pending.key is not None:
                yield pending

    def drop_abandoned(self) -> list[Request]:
        """Remove the requests whose clients have gone, and return them."""
        abandoned = [p for p in self._by_deadline if p.key is not None and p.origin.has_closed()]
        for pending in abandoned:
            self.remove(pending)
        self._compact()
        return [pending.request for pending in abandoned]

    def _compact(self) -> None:
        self._by_deadline = sorted(entry for entry in self._by_deadline if entry.key is not None)
        self._compact_at = 64 + 2 * len(self._by_deadline)

    def _forget_key(self, pending: PendingRequest) -> None:
        if pending.key is not None:
            del self._by_key[pending.key][pending]
            if not self._by_key[pending.key]:
                del self._by_key[pending.key]
            pending.key = None
