"""Decides that a wait is hopeless, and whose fault that is.

A rank that gives up because of another writes that rank's name in its note. Whoever then finds
it gone blames the name in the note, so every rank reports the first cause and not an echo.
"""

from __future__ import annotations

import contextlib
import copy
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NoReturn

import msgspec

from shm._core import Exchange, Rings
from zmqdist.errors import (
    DistBackendError,
    DistTimeoutError,
    PeerFailedError,
    RanksError,
    name_ranks,
)
from zmqdist.host.lifetime import ending_by_exception
from zmqdist.host.process import Process

_EXCUSE_SECONDS = 5.0  # a rank that leaves later than this after a failure has its own reasons


class _Note(msgspec.Struct, array_like=True):
    ranks: list[int]
    late: bool = False

    @classmethod
    def of(cls, error: RanksError) -> _Note:
        return cls(error.ranks, isinstance(error, DistTimeoutError))


class Watch:
    """Ranks are group ranks here, except in notes and errors, which use their global `names`."""

    def __init__(
        self,
        title: str,
        rank: int,
        names: Sequence[int],
        processes: Sequence[Process],
        seconds: float,
        siblings: weakref.WeakSet[Watch],
    ) -> None:
        self.title, self.rank, self.names, self.seconds = title, rank, names, seconds
        self.failure: DistBackendError | None = None
        self._forked = False
        self._patience: float | None = None
        # Looking at a peer takes 15 microseconds, so large groups look less often.
        self.pause = 0.02 + 0.0005 * len(names)
        self._processes = processes
        self._siblings = siblings
        self._excuse: tuple[_Note, float, object] | None = None

    def begin(self, exchange: Exchange, rings: Rings) -> None:
        self.exchange, self.rings = exchange, rings
        self._siblings.add(self)

    def check(self, what: str, waited: float, awaited: Callable[[], list[int]]) -> float:
        """For a collective, which no rank can have finished while we still wait for some.

        Raises if the wait is hopeless; otherwise returns how long to sleep before asking again.
        """
        self.raise_if_failed()
        seconds = self._patience or self.seconds
        gone = self.gone(range(len(self.names)))
        missing = awaited()  # looked at second: a rank may do its part and then leave
        if missing:
            # One that came and ran out of patience does not cut short our own.
            self.blame(what, [r for r in gone if r in missing or not self._note_of(r).late])
            if waited >= seconds:
                self.fail(self.timeout(what, seconds, missing))
        return max(0.0, min(self.pause, seconds - waited))

    def timeout(self, what: str, seconds: float, missing: Iterable[int]) -> DistTimeoutError:
        late = [self.names[rank] for rank in missing]
        cause = f"{name_ranks(late)} did not arrive" if late else "it has not finished"
        return DistTimeoutError(
            f"{what} on {self.title} timed out after {seconds:g} s: {cause}", late
        )

    def gone(self, ranks: Iterable[int]) -> list[int]:
        peers = (rank for rank in ranks if rank != self.rank)
        return [r for r in peers if self.exchange.has_left(r) or self._processes[r].is_dead()]

    def first_causes(self, names: Iterable[int]) -> set[int]:
        """For each of these global ranks that is gone: the ranks that it blamed, or else itself."""
        gone = self.gone(self.names.index(name) for name in names if name in self.names)
        notes = {self.names[rank]: self._note_of(rank) for rank in gone}
        return {c for name, note in notes.items() for c in ([name] if note.late else note.ranks)}

    def left_in_peace(self, rank: int) -> bool:
        return self.exchange.has_left(rank) and not self.exchange.read_note(rank)

    def blame(self, what: str, gone: Sequence[int]) -> None:
        """Fail because these ranks are gone, if there are any."""
        if not gone:
            return
        notes = [self._note_of(rank) for rank in gone]
        if dead := {name for note in notes if not note.late for name in note.ranks}:
            self.fail(PeerFailedError(f"{what} on {self.title}: {self._fates(dead)}", dead))
        late = {name for note in notes for name in note.ranks}
        quitters = name_ranks(self.names[rank] for rank in gone)
        problem = f"{quitters} timed out waiting for {name_ranks(late)}"
        self.fail(DistTimeoutError(f"{what} on {self.title}: {problem}", late))

    def fail(self, error: RanksError) -> NoReturn:
        """Leave the group for good, telling its ranks and those of our other groups why."""
        if not self.failure:
            self._write(_Note.of(error))
            self.exchange.leave()
            self.rings.idle = False
            self.failure = copy.copy(error)  # without the traceback, which holds the arrays
            for sibling in list(self._siblings):
                sibling.excuse(error)
        raise error

    def raise_if_failed(self) -> None:
        if self.failure:
            raise copy.copy(self.failure)
        if self.exchange.closed:
            raise DistBackendError(
                f"{self.title} is out of step because a call was interrupted; form a new group"
            )

    def raise_if_forked(self) -> None:
        """Comes before any lock is taken, since a forked child may have inherited it locked."""
        if self._forked:
            self.raise_if_failed()

    def disown(self) -> None:
        """In a forked child: refuse every call, and touch nothing that the parent uses."""
        self._forked = self.exchange.closed = True
        self.rings.idle = False
        self.failure = DistBackendError(
            f"{self.title} belongs to the process that made it; a forked child cannot use it"
        )

    @contextlib.contextmanager
    def patience(self, seconds: float | None) -> Iterator[None]:
        """Another timeout, for the collectives inside the block. None changes nothing."""
        outer, self._patience = self._patience, seconds or self._patience
        try:
            yield
        finally:
            self._patience = outer

    def leave(self) -> None:
        if not self.failure:  # otherwise the note says why already
            if note := self._parting_note():
                self._write(note)
            self.failure = DistBackendError(f"{self.title} has been destroyed")
        self.exchange.leave()
        self._siblings.discard(self)

    def excuse(self, error: RanksError) -> None:
        """This process has met `error` elsewhere. If it leaves this group now, that is why."""
        if self.failure:
            return
        note = _Note.of(error)
        self._excuse = (note, time.monotonic(), self._progress())
        if not note.late and set(note.ranks) & set(self.names):
            self._write(note)  # now, in case we are killed: this group has lost that rank too

    def _parting_note(self) -> _Note | None:
        if self._excuse:
            note, when, progress = self._excuse
            if time.monotonic() - when < _EXCUSE_SECONDS and progress == self._progress():
                return note
        return _Note([self.names[self.rank]]) if ending_by_exception() else None

    def _progress(self) -> object:
        return self.exchange.started, self.rings.moves

    def _write(self, note: _Note) -> None:
        self.exchange.write_note(msgspec.msgpack.encode(note))

    def _note_of(self, rank: int) -> _Note:
        try:
            return msgspec.msgpack.decode(self.exchange.read_note(rank), type=_Note)
        except msgspec.DecodeError:  # there is none, or its writer was killed half way
            return _Note([self.names[rank]])

    def _fates(self, names: Iterable[int]) -> str:
        def fate(name: int) -> str:
            if name not in self.names:
                return f"rank {name} failed, and a rank of this group left because of that"
            rank = self.names.index(name)
            verb = "left the group" if self.exchange.has_left(rank) else "died"
            return f"rank {name} (pid {self._processes[rank].pid}) {verb}"

        return "; ".join(fate(name) for name in sorted(names))
