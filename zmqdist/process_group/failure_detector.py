"""Decides that a wait can never end, or has timed out, and which rank is the cause.

A rank that gives up because of another writes that rank's number in its failure record, in shared
memory. Whoever then finds it gone blames the rank in the record, so every rank reports the first
cause, and not a rank that only left because of it.
"""

from __future__ import annotations

import copy
import itertools
import math
import struct
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from shm.core import Engine, Request
from shm.requests import ANY_TAG, Collective, Message, collective, details, message
from zmqdist.base import clock
from zmqdist.diagnostics.stalls import StallWatch
from zmqdist.errors import (
    DistBackendError,
    DistTimeoutError,
    PeerFailedError,
    RanksError,
    name_ranks,
)
from zmqdist.host.lifetime import ending_by_exception
from zmqdist.host.process import Process

_RECENT_SECONDS = 5.0  # leaving a group this soon after a failure elsewhere is blamed on that
_LOOKUPS_IN_A_CHECK = 16  # in /proc; in a larger group, each check takes the next so many ranks
_SOON_SECONDS = 0.001
_RECORD_BITS = 3968
_RECORD = struct.Struct(f"<?I{_RECORD_BITS // 8}s")  # within the 504 bytes that a rank has for it
_STEP_GRACE_SECONDS = 0.25
"""Wait this much longer in the middle of a call. The missing rank may itself be waiting for a
payload, and should time out first so that it can report that payload's sender."""


class _Record(NamedTuple):
    """A failure record: the ranks that its writer blames, and whether they were only late."""

    ranks: list[int]
    late: bool = False

    @classmethod
    def of(cls, error: RanksError) -> _Record:
        return cls(error.ranks, isinstance(error, DistTimeoutError))

    def encode(self) -> bytes:
        """A bit for each rank from the lowest on, so that all the ranks of a host fit."""
        lowest = min(self.ranks)
        bits = sum(1 << rank - lowest for rank in set(self.ranks) if rank - lowest < _RECORD_BITS)
        return _RECORD.pack(self.late, lowest, bits.to_bytes(_RECORD_BITS // 8, "little"))

    @classmethod
    def decode(cls, written: bytes) -> _Record:
        late, lowest, mask = _RECORD.unpack(written)
        bits = int.from_bytes(mask, "little")
        return cls([lowest + n for n in range(bits.bit_length()) if bits >> n & 1], late)


class FailureDetector:
    """Watches one group for this rank, and ends the group when a wait fails.

    Ranks are group ranks here, except in records and errors, which use global ranks.

    `processes` is empty if the ranks are on several hosts. `siblings` are the detectors of this
    process's other groups.
    """

    def __init__(
        self,
        title: str,
        rank: int,
        global_ranks: tuple[int, ...],
        processes: Sequence[Process],
        seconds: float,
        siblings: weakref.WeakSet[FailureDetector],
    ) -> None:
        self.title, self.rank, self.global_ranks, self.seconds = title, rank, global_ranks, seconds
        self.failure: DistBackendError | None = None
        self.stalls: StallWatch | None = None
        self.is_leaving = False
        """Only this rank's last sends matter now, and one receiver's end must not lose the rest."""
        self.disconnected: set[int] = set()
        """The ranks on other hosts whose connection has closed."""
        # The kernel reports a death at once. These checks are for timeouts and signals, and for
        # a rank that dies without that report. Looking one up takes 15 microseconds.
        self.pause = 0.1 + 0.0005 * len(processes)
        self._processes = processes
        self._next_to_look_up = itertools.cycle(range(len(processes)))
        self._found_dead: set[int] = set()
        self._siblings = siblings
        self._recent_failure: tuple[_Record, float, object] | None = None

    def begin(self, engine: Engine[Any], end: Callable[[], object]) -> None:
        """`end` ends the engine, and whatever else the other ranks may be waiting on."""
        self._engine, self._end = engine, end
        self._siblings.add(self)

    # Waits

    def check(self, awaited: Request | None, waited: float) -> float:
        """End the group if a wait is hopeless. Returns the seconds until the next check."""
        gone = self.gone()  # before the poll, since a rank may do its part and then leave
        if self.is_leaving:
            for rank in gone:
                self._engine.drop_sends(rank)
            return self.pause
        messages = self._engine.messages() if gone else []  # the poll does not cover later ones
        has_backlog = self._engine.poll()
        remaining = self._check_collectives(gone)
        if gone and has_backlog:  # what they sent before leaving still counts
            remaining = min(remaining, _SOON_SECONDS)
        elif gone:
            self._check_messages(messages, gone)
        if awaited is not None and waited and isinstance(details(awaited), Message):
            remaining = min(remaining, self.seconds - waited)
            if waited >= self.seconds:
                self.expire(awaited)
        if awaited is not None:
            self.report_long_wait(awaited, waited)
        return max(0.0, min(self.pause, remaining))

    def report_long_wait(self, request: Request, waited: float) -> None:
        """Tell the job's other ranks what this one waits for, if it has been waiting for long."""
        if not self.stalls or not self.stalls.is_due(waited):
            return
        found = details(request)
        if isinstance(found, Message):
            peer = "any rank" if found.peer is None else f"rank {self.global_ranks[found.peer]}"
            direction = "to" if found.operation == "send" else "from"
            call = self.name(found).replace(" ", f" {direction} {peer} ", 1)
        elif (head := self._engine.head()) and head[1]:
            absent = name_ranks(self.global_ranks[rank] for rank in head[1])
            call = f"{self.name(collective(head[0]))}, waiting for {absent}"
            waited = min(waited, head[2])  # a long transfer that keeps moving is not stuck
        else:
            return
        if not found.is_done:
            self.stalls.note_wait(call, waited)

    def expire(self, request: Request) -> None:
        """Time a message out, because a thread has waited for it for the group's whole timeout.

        Nothing else times a message out, so a receive may stay posted for any time.
        """
        found = details(request)
        if isinstance(found, Message) and not found.is_done:
            self.fail(self.timeout(found, self.seconds))

    def timeout(
        self, request: Collective | Message, seconds: float, missing: Iterable[int] | None = None
    ) -> DistTimeoutError:
        if missing is None and isinstance(request, Message):
            missing = self._peers(request)
        elif missing is None:
            missing = head[1] if (head := self._engine.head()) else []
        late = [self.global_ranks[rank] for rank in missing]
        cause = f"{name_ranks(late)} did not arrive" if late else "it has not finished"
        if not late and (head := self._engine.head()):
            first = collective(head[0])
            if first.is_done or first.is_suspended:
                cause = "a callback of earlier work has not returned"
        if others := self._other_messages(request):
            cause = f"{name_ranks(late)} sent nothing with that tag, but {others}"
        return DistTimeoutError(
            f"{self.name(request)} timed out after {seconds:g} s: {cause}", late
        )

    def name(self, request: Collective | Message) -> str:
        """For errors: "all_reduce #3 on group 'world'"."""
        if isinstance(request, Message):
            tag = "with any tag" if request.tag == ANY_TAG else f"with tag {request.tag}"
            what = "of objects" if ANY_TAG < request.tag < 0 else tag
            return f"{request.operation} {what} on {self.title}"
        number = f" #{request.number}" if request.number else ""
        return f"{request.operation}{number} on {self.title}"

    def _check_collectives(self, gone: list[int]) -> float:
        """Returns the seconds until one of them would time out."""
        if not (found := self._engine.head()):
            return math.inf
        head, missing, stalled = collective(found[0]), found[1], found[2]
        queued = [c for c in map(collective, self._engine.queued()) if not c.has_begun]
        now, limits = clock.monotonic(), []
        left = self.seconds - stalled if head.deadline is None else head.deadline - now
        if missing:
            # Ignore ranks that arrived and then timed out; keep our own deadline.
            self.blame(head, [r for r in gone if r in missing or not self._record_of(r).late])
            limits.append((left + _STEP_GRACE_SECONDS * head.is_step, head))
        elif head.is_done and queued:  # its callbacks hold up the queue
            limits.append((self.seconds - stalled, queued[0]))
        elif head.is_suspended:  # the background thread may be stuck in a callback
            limits.append((left, head))
        limits += [(call.deadline - now, call) for call in queued if call.deadline is not None]
        left, first = min(limits, key=lambda limit: limit[0], default=(math.inf, head))
        if left <= 0:
            self.fail(self.timeout(first, first.timeout or self.seconds, missing))
        return left

    def _check_messages(self, messages: list[Request], gone: list[int]) -> None:
        crashed = [rank for rank in gone if not self.left_cleanly(rank)]
        for request in map(message, messages):
            if request.is_done or request.awaits_socket:
                continue
            peers = self._peers(request)
            all_gone = set(peers) <= set(gone)
            self.blame(request, [r for r in peers if r in crashed] or (peers if all_gone else []))

    def _peers(self, request: Message) -> list[int]:
        if request.peer is not None:
            return [request.peer]
        return [rank for rank in range(len(self.global_ranks)) if rank != self.rank]

    def _other_messages(self, request: Collective | Message) -> str:
        """What is waiting for a receive with another tag, if anything."""
        if not isinstance(request, Message) or request.operation == "send":
            return ""
        waiting = [
            f"a message with tag {tag} from rank {self.global_ranks[source]} is waiting"
            if tag >= 0
            else f"objects from rank {self.global_ranks[source]} are waiting"
            for source, tag in self._engine.unexpected(request.peer)
        ]
        return " and ".join(dict.fromkeys(waiting))

    # Ranks that are gone

    def gone(self) -> list[int]:
        known = {*self._engine.left(), *self._engine.died()} if self._processes else set()
        for rank in itertools.islice(
            self._next_to_look_up, min(len(self._processes), _LOOKUPS_IN_A_CHECK)
        ):
            if rank not in known and self._processes[rank].is_dead():
                self._found_dead.add(rank)
        return sorted((known | self._found_dead | self.disconnected) - {self.rank})

    def left_cleanly(self, rank: int) -> bool:
        if not self._processes:  # a closed connection does not say why
            return True
        return rank in self._engine.left() and not self._engine.read_record(rank)

    def first_causes(self, global_ranks: Iterable[int]) -> set[int]:
        """For each of these that is gone: the ranks that it blamed, or else itself."""
        records = {self.global_ranks[rank]: self._record_of(rank) for rank in self.gone()}
        asked = [(rank, records[rank]) for rank in global_ranks if rank in records]
        return {cause for rank, r in asked for cause in ([rank] if r.late else r.ranks)}

    def blame(self, request: Collective | Message, gone: Sequence[int]) -> None:
        """Fail because these ranks are gone, if there are any."""
        if not gone:
            return
        records = [self._record_of(rank) for rank in gone]
        if dead := {rank for record in records if not record.late for rank in record.ranks}:
            causes = [*map(self.what_happened_to, sorted(dead)), self._other_messages(request)]
            problem = "; ".join(filter(None, causes))
            self.fail(PeerFailedError(f"{self.name(request)}: {problem}", dead))
            return
        late = {rank for record in records for rank in record.ranks}
        timed_out = name_ranks(self.global_ranks[rank] for rank in gone)
        problem = f"{timed_out} timed out waiting for {name_ranks(late)}"
        self.fail(DistTimeoutError(f"{self.name(request)}: {problem}", late))

    def _record_of(self, rank: int) -> _Record:
        written = self._engine.read_record(rank) if self._processes else b""
        return _Record.decode(written) if written else _Record([self.global_ranks[rank]])

    def what_happened_to(self, global_rank: int) -> str:
        if global_rank not in self.global_ranks:
            return f"rank {global_rank} failed, and a rank of this group left because of that"
        if not self._processes:
            return f"rank {global_rank} left the group or died"
        rank = self.global_ranks.index(global_rank)
        is_dead = rank in self._engine.died() or self._processes[rank].is_dead()
        verb = "died" if is_dead and rank not in self._engine.left() else "left the group"
        return f"rank {global_rank} (pid {self._processes[rank].pid}) {verb}"

    # The end of the group

    def fail(self, error: DistBackendError) -> None:
        """Leave the group for good, telling its ranks and those of our other groups why.

        Every pending request, and every later one, fails with a copy of the error.
        """
        if not self.failure and not self._engine.ended:
            # The records come first: another thread that sees `failure` ends the group at once.
            if isinstance(error, RanksError) and error.ranks:
                self._write(_Record.of(error))
                for sibling in list(self._siblings):
                    sibling.note_failure(error)
            # A copy has no traceback, which would hold the arrays.
            self.failure = self.failure or copy.copy(error)
        self._end()

    def error(self) -> DistBackendError:
        """Why the engine has ended."""
        return copy.copy(self.failure) or DistBackendError(
            f"{self.title} is out of step because a call was interrupted; form a new group"
        )

    def raise_if_failed(self) -> None:
        if self.failure or self._engine.ended:
            raise self.error()

    def disown(self) -> None:
        """In a forked child: refuse every call, and touch nothing that the parent uses."""
        self._engine.disown()
        self.failure = DistBackendError(
            f"{self.title} belongs to the process that made it; a forked child cannot use it"
        )

    def give_up(self) -> None:
        """End the group, blaming this rank unless it has just seen another one fail."""
        if not self.failure:
            self._write(self._record_for_leaving() or _Record([self.global_ranks[self.rank]]))
            self.failure = DistBackendError(f"{self.title} has been destroyed")
        self._end()

    def begin_leaving(self) -> None:
        """Call this before the engine flushes its sends, which shows this rank as gone."""
        self.is_leaving = True
        self._write_cause_of_leaving()

    def leave(self) -> None:
        self._write_cause_of_leaving()
        self.failure = self.failure or DistBackendError(f"{self.title} has been destroyed")
        self._engine.end()
        self._siblings.discard(self)

    def note_failure(self, error: RanksError) -> None:
        """Remember an error from another group, as the cause if this rank now leaves this one."""
        if self.failure:
            return
        record = _Record.of(error)
        self._recent_failure = (record, clock.monotonic(), self._progress())
        if not record.late and set(record.ranks) & set(self.global_ranks):
            self._write(record)  # now, in case we are killed: this group has lost that rank too

    def _write_cause_of_leaving(self) -> None:
        # After a failure in this group, the record says why already.
        if not self.failure and (record := self._record_for_leaving()):
            self._write(record)

    def _record_for_leaving(self) -> _Record | None:
        if self._recent_failure:
            record, when, progress = self._recent_failure
            if clock.monotonic() - when < _RECENT_SECONDS and progress == self._progress():
                return record
        return _Record([self.global_ranks[self.rank]]) if ending_by_exception() else None

    def _progress(self) -> object:
        return self._engine.collectives_started, self._engine.messages_started

    def _write(self, record: _Record) -> None:
        if self._processes:
            self._engine.write_record(record.encode())
