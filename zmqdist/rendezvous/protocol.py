"""The rendezvous: ranks announce themselves, compare settings, and exchange a few small messages.

The ranks append to one log on a store. All of them read the same entries in the same order, so all
reach the same conclusion about success or failure. Each attempt has a number and a log of its own,
so one store can host any number of them.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NoReturn

import msgspec
from msgspec.msgpack import decode, encode

from zmqdist.base import clock
from zmqdist.errors import (
    DistBackendError,
    DistError,
    DistTimeoutError,
    PeerFailedError,
    name_ranks,
)
from zmqdist.host import folder
from zmqdist.host.process import Process
from zmqdist.rendezvous.init_method import RendezvousParams
from zmqdist.rendezvous.launcher_store import launched_processes
from zmqdist.rendezvous.log import Log
from zmqdist.store.prefix import PrefixStore
from zmqdist.store.protocol import StoreGoneError

_SLICE = 0.04
_GRACE = 3.0  # how long a failing rendezvous stays open, so that late ranks learn the cause
_RECENT = 30.0  # for how long after that a rank that arrives is still told of the failure


class PeerInfo(msgspec.Struct, tag=True):
    """What a rank announces. `settings` must be equal on all ranks, and `payload` may differ.

    zmqdist's version is among them. So this and the log must keep their form in every release.
    """

    rank: int
    size: int
    process: Process
    settings: dict[str, str]
    payload: bytes
    nonce: bytes


class _Message(msgspec.Struct, tag=True):
    rank: int
    step: int
    payload: bytes


class _Failure(msgspec.Struct, tag=True):
    message: str
    dead: list[int] = []
    late: list[int] = []

    def error(self) -> DistError:
        if self.dead:
            return PeerFailedError(self.message, self.dead)
        return (
            DistTimeoutError(self.message, self.late)
            if self.late
            else DistBackendError(self.message)
        )


class _Outcome(msgspec.Struct):
    peers: list[PeerInfo]
    failure: _Failure | None
    time: float


_Entry = PeerInfo | _Message | _Failure
_decode_entry = msgspec.msgpack.Decoder(_Entry).decode


class Rendezvous:
    """One rank's part in a rendezvous.

    Use it in a `with` block, so that an exception on one rank reaches the others.

    `names` are the ranks as errors should call them. `expected` are their processes, if known.
    """

    def __init__(
        self,
        params: RendezvousParams,
        topic: str,
        seconds: float,
        names: Sequence[int] | None = None,
        expected: Sequence[Process] = (),
    ) -> None:
        self._params = params
        self._store = PrefixStore(f"zmqdist/{params.job}/{topic}", params.store).clone()
        self._store.set_timeout(max(seconds, _GRACE))
        self._title = f"rendezvous for {topic.partition('/')[0]}"
        self._seconds = seconds
        self._deadline = clock.monotonic() + seconds
        self._names = names or range(params.size)
        self._expected = expected
        self._attempt: int | None = None
        self._step = 0
        self._peers: list[PeerInfo] = []
        self._messages: dict[tuple[int, int], bytes] = {}
        self._failure: _Failure | None = None

    def join(self, settings: Mapping[str, str], payload: bytes = b"") -> list[PeerInfo]:
        """Wait for every rank, and return what each announced, in rank order."""
        rank, size = self._params.rank, self._params.size
        info = PeerInfo(rank, size, Process.current(), dict(settings), payload, os.urandom(8))
        self._expected = self._expected or launched_processes(self._params.store, size)
        earlier_conflict = self._announce(info)
        give_up_at = clock.monotonic() + _GRACE
        conflict = None
        while not self._is_complete():
            if self._is_stale(info):
                self._end_attempt()
                earlier_conflict, conflict = self._announce(info), None
                continue
            if not conflict and (conflict := _conflict(self._peers, self._names)):
                give_up_at = clock.monotonic() + _GRACE
            everyone_knows = len(self._peers) >= max(other.size for other in self._peers)
            overdue = clock.monotonic() > min(give_up_at, self._deadline)
            if conflict and (everyone_knows or overdue):
                self._fail(_Failure(f"{self._title}: {_conflict(self._peers, self._names)}"))
            if earlier_conflict and overdue and len(self._peers) == 1:
                self._fail(_Failure(f"{self._title}: {earlier_conflict}"))
            self._wait(set(range(size)) - {other.rank for other in self._peers})
        if info not in self._peers:
            self._attempt = None  # the others are complete without us; do not disturb them
            raise DistBackendError(f"{self._title}: {_conflict([*self._peers, info], self._names)}")
        self._conclude()
        return sorted(self._peers, key=lambda other: other.rank)

    def all_gather(self, payload: bytes) -> list[bytes]:
        return self._collect(range(self._params.size), payload)

    def broadcast(self, payload: bytes) -> bytes:
        """Returns the payload of rank 0."""
        return self._collect([0], payload)[0]

    def await_failure(self) -> NoReturn:
        """Wait for another rank to report its failure, whose effect this rank has seen already."""
        give_up_at = clock.monotonic() + _GRACE
        while clock.monotonic() < give_up_at:
            self._wait(set())
        raise DistBackendError(f"{self._title}: rank 0's shared memory cannot be found from here")

    def __enter__(self) -> Rendezvous:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return
        if self._attempt is not None and not self._failure:
            me = self._names[self._params.rank]
            with contextlib.suppress(DistError):
                self._fail(_Failure(f"{self._title}: rank {me} gave up: {error!r}", dead=[me]))
        folder.sweep()
        if isinstance(error, StoreGoneError) and self._params.hosted_by_rank_0:
            known = self._failure or _Failure(f"{self._title}: rank 0 died or left", dead=[0])
            raise known.error() from error

    # The log

    def _append(self, entry: _Entry) -> None:
        self._log.append(encode(entry))
        self._read()

    def _read(self) -> bool:
        """Returns whether there were new entries."""
        entries = self._log.read()
        for entry in entries:
            self._absorb(entry)
        return bool(entries)

    def _absorb(self, data: bytes) -> None:
        match _decode_entry(data):
            case PeerInfo() as info if not self._failure and not self._is_complete():
                self._peers.append(info)
            case _Message(rank, step, payload):
                self._messages[step, rank] = payload
            case _Failure() as failure if not self._failure:
                self._failure = failure

    def _is_complete(self) -> bool:
        peers = self._peers
        return bool(peers) and len(peers) == peers[0].size and not _conflict(peers, self._names)

    def _is_stale(self, mine: PeerInfo) -> bool:
        """Whether a killed job left this attempt: a dead process has a rank that another claims."""
        peers = self._peers if mine in self._peers else [*self._peers, mine]
        claims = Counter(info.rank for info in peers)
        return not self._failure and any(claims[c.rank] > 1 and c.process.is_dead() for c in peers)

    # Steps

    def _announce(self, info: PeerInfo) -> str | None:
        """Join the current attempt.

        Returns this rank's conflict with the attempt before, if it may have come too late for that.
        """
        while True:
            attempt = self._store.add("attempt", 0)
            earlier_conflict = self._check_earlier_attempt(attempt - 1, info)
            self._attempt, self._peers = attempt, []
            self._log = Log(self._store, str(attempt))
            self._append(info)
            if self._is_complete():
                self._log.signal(self._step)
            if self._failure and info not in self._peers:  # it had failed before this rank came
                self._conclude()
            elif self._is_stale(info):
                self._end_attempt()
            else:
                return earlier_conflict
            self._failure = None

    def _check_earlier_attempt(self, attempt: int, info: PeerInfo) -> str | None:
        """Check whether this process was meant to join an attempt that has just ended.

        If that attempt failed without it, raise the same failure. If it succeeded with another
        world size, return the conflict, to be reported if no other rank joins the new attempt.
        """
        key = f"{attempt}/outcome"
        if attempt < 0 or not self._store.check([key]):
            return None
        outcome = decode(self._store.get(key), type=_Outcome)
        peers = outcome.peers
        if clock.since_epoch() - outcome.time > _RECENT or any(
            c.process == info.process for c in peers
        ):
            return None
        if all(other.size != info.size for other in peers):
            return None
        if not outcome.failure:
            alive = not any(other.process.is_dead() for other in peers)
            return _conflict([*peers, info], self._names) if alive else None
        if outcome.failure.late or any(other.rank == info.rank for other in peers):
            return None
        if outcome.failure.dead and Log(self._store, str(attempt + 1)).exists():
            return None  # somebody is trying again already
        if self._store.add(f"{attempt}/told/{info.rank}", 1) == 1:
            raise outcome.failure.error()
        return None

    def _collect(self, ranks: Sequence[int], payload: bytes) -> list[bytes]:
        self._step += 1
        self._deadline = max(self._deadline, clock.monotonic() + _GRACE)
        if self._params.rank in ranks:
            self._append(_Message(self._params.rank, self._step, payload))
            if all((self._step, rank) in self._messages for rank in ranks):
                self._log.signal(self._step)
        while missing := {rank for rank in ranks if (self._step, rank) not in self._messages}:
            self._wait(missing)
        return [self._messages[self._step, rank] for rank in ranks]

    def _wait(self, missing: set[int]) -> None:
        """Wait a moment for the step to be complete. If nothing new comes, find out why."""
        if self._failure:
            self._fail(self._failure)
        pause = _SLICE * max(1, self._params.size / 8)  # looking costs more in a larger group
        if missing:
            self._log.await_signal(self._step, min(pause, self._seconds))
        else:
            time.sleep(pause)
        if self._read():
            return
        dead = self._dead()
        if dead and not self._read():  # they may have done their part and left
            self._fail(_Failure(f"{self._title}: {name_ranks(dead)} died or left", dead=dead))
        if not dead and missing and clock.monotonic() > self._deadline:
            late = [self._names[rank] for rank in missing]
            problem = f"{name_ranks(late)} did not arrive within {self._seconds:g} s"
            self._fail(_Failure(f"{self._title}: {problem}", late=late))

    def _dead(self) -> list[int]:
        processes = dict(enumerate(self._expected)) | {c.rank: c.process for c in self._peers}
        known = range(self._params.size)
        return [self._names[r] for r, p in processes.items() if r in known and p.is_dead()]

    def _fail(self, failure: _Failure) -> NoReturn:
        """Log the failure, and raise the first one in the log, as every other rank will."""
        if not self._failure:
            self._append(failure)
        self._conclude()
        raise (self._failure or failure).error()

    def _conclude(self) -> None:
        if self._failure or self._params.rank == 0:
            outcome = _Outcome(self._peers, self._failure, clock.since_epoch())
            self._store.compare_set(f"{self._attempt}/outcome", b"", encode(outcome))
        self._end_attempt()

    def _end_attempt(self) -> None:
        assert self._attempt is not None
        self._store.compare_set("attempt", str(self._attempt), str(self._attempt + 1))


def _conflict(peers: list[PeerInfo], names: Sequence[int]) -> str | None:
    def called(rank: int) -> int:
        return names[rank] if rank < len(names) else rank

    described = [{"the world size": str(info.size), **info.settings} for info in peers]
    for setting in described[0]:
        holders: dict[str | None, list[int]] = {}
        for info, settings in zip(peers, described, strict=True):
            holders.setdefault(settings.get(setting), []).append(called(info.rank))
        if len(holders) > 1:
            sides = ", ".join(f"{value} on {name_ranks(ranks)}" for value, ranks in holders.items())
            return f"the ranks disagree on {setting}: {sides}"
    rank, claims = Counter(info.rank for info in peers).most_common(1)[0]
    if claims > 1:
        pids = " and ".join(str(info.process.pid) for info in peers if info.rank == rank)
        return f"processes {pids} both claim rank {called(rank)}; give each its own RANK"
    return None
