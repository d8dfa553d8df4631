"""The threads that serve calls.

One of them, the leader, listens and runs what arrives itself, so a short call costs no hand-over.
Another stands by, and takes the lead when the leader blocks or stays in one job for long. A job
that waits for an RPC does not count against the limit, so nested calls cannot starve the crew.
"""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar

URGENT = -1
"""The depth of replies and of the agent's own calls, which never wait for a place."""

MOST_NESTED = 500

_GLANCE_SECONDS = 0.002  # how often the stand-by looks at a busy leader
_GLANCES_BEFORE_SLEEP = 20
_SPARE_SECONDS = 5.0
_MOST_STARTED = 128  # at each depth, blocked ones included; deeper calls can always go on
_MOST_QUEUED = 4096  # beyond this, requests are left with their senders
_LISTEN_EVERY = 64  # jobs
_log = logging.getLogger(__name__)
_depth = ContextVar("zmqdist.rpc.depth", default=0)  # so that a handler's callbacks inherit it

Job = Callable[[], object]


class _Member(threading.Thread):
    def __init__(self, crew: Crew) -> None:
        super().__init__(name="zmqdist-rpc", daemon=True)
        self.crew = crew
        self.depth = URGENT
        self.blocked = False

    def run(self) -> None:
        try:
            while self.crew._stand_by(self):
                self.crew._work(self)
        finally:
            self.crew._members.discard(self)
            del self.crew


depth = _depth.get
"""How many calls deep a call from here is: 0 unless a handler makes it."""


def is_serving() -> bool:
    return isinstance(threading.current_thread(), _Member)


def refuse_if_too_deep() -> None:
    """Each handler in a chain of nested calls holds a thread."""
    thread = threading.current_thread()
    if (
        isinstance(thread, _Member)
        and min(thread.depth + 1, len(thread.crew._started)) > MOST_NESTED
    ):
        raise RecursionError(f"RPCs are nested more than {MOST_NESTED} deep on one worker")


def blocking() -> contextlib.AbstractContextManager[None]:
    """Wrap every wait for another worker in this."""
    thread = threading.current_thread()
    if isinstance(thread, _Member) and not thread.blocked:
        refuse_if_too_deep()
        return thread.crew._step_aside(thread)
    return _NOT_A_MEMBER


_NOT_A_MEMBER = contextlib.nullcontext()


class Crew:
    """`listen(wait, take_requests)` is called by one thread at a time; `wake` cuts it short."""

    def __init__(
        self, limit: int, listen: Callable[[bool, bool], None], wake: Callable[[], None]
    ) -> None:
        self.unfinished = self.finished = 0
        """Jobs other than urgent ones."""
        self.blocked = 0
        """The jobs that are waiting for another worker."""
        self._limit, self._listen, self._wake = limit, listen, wake
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._stand_by_turn = threading.Lock()
        self._members: set[_Member] = set()
        self._urgent: deque[Job] = deque()
        self._queues: dict[int, deque[Job]] = {}
        self._started: Counter[int] = Counter()
        self._running = self._spare = 0
        self._leader: _Member | None = None
        self._leader_jobs = 0
        self._leader_is_busy = self._stand_by_sleeps = self._stopped = False

    def start(self) -> None:
        with self._lock:
            self._hire()

    def add(self, job: Job, depth: int = URGENT) -> None:
        """From inside `listen`; any other caller must `wake` the leader afterwards."""
        if depth == URGENT:
            self._urgent.append(job)
            return
        with self._lock:
            self._queues.setdefault(depth, deque()).append(job)
            self.unfinished += 1

    def stop(self, seconds: float) -> None:
        """Drop the queued jobs, and give running ones `seconds`. Nobody listens afterwards."""
        with self._lock:
            self._stopped = True
            self._changed.notify_all()
        self._wake()
        deadline = time.monotonic() + seconds
        for member in self._members.copy() - {threading.current_thread()}:
            member.join(max(0, deadline - time.monotonic()))
        while (leader := self._leader) and not self._leader_is_busy and leader.is_alive():
            leader.join(0.01)
        with self._lock:  # the jobs go after it, since their finalizers may be the user's
            dropped = self._urgent, self._queues
            self._urgent, self._queues = deque(), {}
        del dropped

    def _hire(self) -> None:
        member = _Member(self)
        with contextlib.suppress(RuntimeError):  # no more threads: make do with those we have
            member.start()
            self._members.add(member)
            self._spare += 1

    def _stand_by(self, me: _Member) -> bool:
        """Wait to become the leader. False if this thread is no longer needed."""
        while not self._stand_by_turn.acquire(timeout=_SPARE_SECONDS):
            with self._lock:
                if self._spare > 1:
                    self._spare -= 1
                    return False
        try:
            with self._lock:
                seen, glances = -1, 0
                while not self._stopped and self._leader:
                    unchanged = self._leader_jobs == seen
                    if unchanged and self._leader_is_busy:
                        break
                    seen, glances = self._leader_jobs, glances + 1 if unchanged else 0
                    self._stand_by_sleeps = glances > _GLANCES_BEFORE_SLEEP
                    self._changed.wait(None if self._stand_by_sleeps else _GLANCE_SECONDS)
                if self._stopped:
                    return False
                self._leader, self._leader_is_busy, self._stand_by_sleeps = me, False, False
                self._spare -= 1
                if not self._spare:
                    self._hire()
                return True
        finally:
            self._stand_by_turn.release()

    def _work(self, me: _Member) -> None:
        """Run jobs, and listen while leading. Returns when there is neither to do."""
        since_listening = 0
        while not self._stopped:
            with self._lock:
                leading = self._leader is me
                overdue = leading and since_listening >= _LISTEN_EVERY
                job = None if overdue else self._take(me)
                if not job and not leading:
                    self._spare += 1
                    return
            try:
                if job:
                    if depth() != me.depth + 1:
                        _depth.set(me.depth + 1)
                    job()
                else:
                    room = self.blocked > 0 or self.unfinished < _MOST_QUEUED
                    self._listen(not overdue, room)
            except BaseException:
                _log.exception("an RPC thread met an error of its own")
            since_listening = since_listening + 1 if job else 0
            if job:
                del job  # before it counts as finished, since it may hold references
                self._finish(me)

    def _take(self, me: _Member) -> Job | None:
        if self._urgent:
            job, me.depth = self._urgent.popleft(), URGENT
        elif self._queues and self._running < self._limit:
            open_depths = [
                d for d in self._queues if self._started[d] < _MOST_STARTED + self._limit
            ]
            if not open_depths:
                return None
            me.depth = max(open_depths)
            job = self._queues[me.depth].popleft()
            if not self._queues[me.depth]:
                del self._queues[me.depth]
            self._running += 1
            self._started[me.depth] += 1
        else:
            return None
        if self._leader is me:
            self._leader_jobs += 1
            self._leader_is_busy = True
            if self._stand_by_sleeps:
                self._stand_by_sleeps = False
                self._changed.notify()
        return job

    def _finish(self, me: _Member) -> None:
        with self._lock:
            if me.depth != URGENT:
                self._running -= 1
                self._started[me.depth] -= 1
                if me.depth and not self._started[me.depth]:  # a chain of calls may never end
                    del self._started[me.depth]
                self.unfinished -= 1
                self.finished += 1
            if self._leader is me:
                self._leader_is_busy = False

    @contextlib.contextmanager
    def _step_aside(self, me: _Member) -> Iterator[None]:
        counted = me.depth != URGENT
        with self._lock:
            me.blocked = True
            self._running -= counted
            self.blocked += 1
            if self._leader is me:
                self._leader = None
                self._changed.notify()
            place_freed = self._leader is not None and bool(self._queues)
        if place_freed:
            self._wake()
        try:
            yield
        finally:
            with self._lock:
                me.blocked = False
                self._running += counted
                self.blocked -= 1
