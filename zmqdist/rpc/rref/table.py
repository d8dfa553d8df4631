"""Keeps each object that this worker owns for exactly as long as some worker can reach it.

A reference that is held away from the owner is called a fork, and the owner keeps a list of the
forks and their holders. A worker that passes a reference on first has the owner add the new fork to
that list, and only then sends it. So the list is never empty while a fork exists or is on its way,
in whatever order messages arrive, and whoever dies.

References on the owner itself point straight to the entry, so Python's reference counting covers
them.
"""

from __future__ import annotations

import itertools
import weakref
from typing import Any, NamedTuple

from zmqdist.errors import PeerFailedError
from zmqdist.rpc.core import reentry
from zmqdist.rpc.core.future import Future

Id = tuple[int, int]
"""Names an object or a fork: the rank that made it, and a serial number."""


class ForkData(NamedTuple):
    """What a message carries for each reference in it. One sent to the owner needs no fork."""

    owner: int
    id: Id
    fork: Id | None


class Entry:
    """An owned object, which may not have been made yet, and the holder of each of its forks."""

    def __init__(self, id: Id) -> None:
        self.id = id
        self.value: Future[Any] = Future()
        self.value._key = id
        self.forks: dict[Id, int] = {}
        self.requested = False
        """The call that makes the value has arrived."""


class OwnerTable:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._serials = itertools.count()
        self._entries: weakref.WeakValueDictionary[Id, Entry] = weakref.WeakValueDictionary()
        self._forked: dict[Id, Entry] = {}
        self._gone: set[int] = set()

    def __len__(self) -> int:
        return len(self._entries)

    def new_id(self) -> Id:
        return self._rank, next(self._serials)

    def entry(self, id: Id) -> Entry:
        """Find or make an entry. Messages about it may overtake the call that makes its value.

        The creator's fork has the entry's own id, and is listed from the start.
        """
        with reentry.lock:
            entry = self._entries.get(id)
            if entry is None:
                entry = self._entries[id] = Entry(id)
                if id[0] in self._gone:
                    entry.value.set_exception(_never_made(id))
                elif id[0] != self._rank:
                    entry.forks[id], self._forked[id] = id[0], entry
            return entry

    def add_fork(self, entry: Entry, fork: Id, holder: int) -> None:
        with reentry.lock:
            if holder not in self._gone:
                entry.forks[fork], self._forked[entry.id] = holder, entry

    def drop_fork(self, id: Id, fork: Id) -> None:
        with reentry.lock:
            entry = self._forked.get(id)
            if entry and entry.forks.pop(fork, None) is not None and not entry.forks:
                del self._forked[id]
        # `entry` goes only now, so that the value's finalizer runs outside the lock.

    def forget(self, worker: int) -> list[tuple[ForkData, int]]:
        """Drop a dead worker's forks.

        Returns the forks that it made for others, with their holders. Those are in doubt, because
        it may have died before sending them.
        """
        with reentry.lock:
            self._gone.add(worker)
            entries = self._all_entries()
            forks = [(e.id, *fork) for e in entries for fork in e.forks.copy().items()]
        for entry in entries:
            if entry.id[0] == worker and not entry.requested:
                entry.value._try_complete(None, _never_made(entry.id))
        doubtful = []
        for id, fork, holder in forks:
            if holder == worker:
                self.drop_fork(id, fork)
            elif fork[0] == worker:
                doubtful.append((ForkData(self._rank, id, fork), holder))
        return doubtful

    def close(self, error: Exception) -> None:
        with reentry.lock:
            entries, self._forked = self._all_entries(), {}
        for entry in entries:
            entry.value._try_complete(None, error)

    def _all_entries(self) -> list[Entry]:
        """Iterating over the table itself would fail if a finalizer added to it meanwhile."""
        return [entry for reference in self._entries.valuerefs() if (entry := reference())]


def _never_made(id: Id) -> PeerFailedError:
    return PeerFailedError(f"rank {id[0]} ended before its remote() call arrived", [id[0]])
