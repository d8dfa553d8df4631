"""The threads that listen for messages and run handlers, as a leader and its followers.

The leader listens, and runs what arrives itself, so a short call never passes between threads. One
follower watches it, and becomes the leader when it blocks or stays in one task for long.

A task that is waiting for an RPC does not count against the limit on running tasks, so nested calls
cannot starve the pool. Each request has a depth, which is the number of calls that it is nested in.
Deeper requests run first, because shallower ones may be waiting for them.
"""

from __future__ import annotations

import contextlib
import logging
import threading
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar

from zmqdist.base import clock
from zmqdist.host.threads import Daemon
from zmqdist.private.cpython import thread_being_started
from zmqdist.rpc.core import reentry
from zmqdist.rpc.core.reentry import this_thread

URGENT = -1
"""The depth of replies and control messages, which run even when the pool is at its limit."""

MOST_NESTED = 500

_CHECK_SECONDS = 0.002  # how often the next leader checks whether the present one is stuck
_CHECKS_BEFORE_SLEEP = 20
_IDLE_SECONDS = 5.0
_MOST_STARTED = 128  # at each depth, blocked ones included; deeper calls can always go on
_MOST_QUEUED = 4096  # beyond this, requests are left with their senders
_LISTEN_EVERY = 64  # tasks
_log = logging.getLogger(__name__)
_depth = ContextVar("zmqdist.rpc.depth", default=0)  # so that a handler's callbacks inherit it

Task = Callable[[], object]
_Queued = tuple[Task, Hashable]
_NO_TASK = None, None


class _PoolThread(Daemon):
    def __init__(self, pool: ThreadPool) -> None:
        super().__init__("zmqdist-rpc")
        self.pool = pool
        self.depth = URGENT
        self.blocked = False

    def run(self) -> None:
        this_thread.is_between_tasks = True
        self.pool._starting.discard(self)
        try:
            while self.pool._follow(self):
                self.pool._work(self)
        finally:
            self.pool._threads.discard(self)
            del self.pool


depth = _depth.get
"""How many calls deep a call from here is: 0 unless a handler makes it."""


def is_serving() -> bool:
    return isinstance(threading.current_thread(), _PoolThread)


def refuse_if_too_deep() -> None:
    """Limit the depth of nested calls, since each handler in such a chain holds a thread."""
    thread = threading.current_thread()
    if (
        isinstance(thread, _PoolThread)
        and min(thread.depth + 1, len(thread.pool._started)) > MOST_NESTED
    ):
        raise RecursionError(f"RPCs are nested more than {MOST_NESTED} deep on one worker")


def blocking() -> contextlib.AbstractContextManager[None]:
    """Wrap every wait for another worker in this, so that the pool runs other tasks meanwhile."""
    thread = threading.current_thread()
    if isinstance(thread, _PoolThread) and not thread.blocked:
        refuse_if_too_deep()
        return thread.pool._while_blocked(thread)
    return _OUTSIDE_THE_POOL


_OUTSIDE_THE_POOL = contextlib.nullcontext()


class ThreadPool:
    """Runs at most `limit` tasks at once, not counting urgent and blocked ones.

    The leader calls `listen(wait, take_requests)`, which passes new tasks to `add`. `wake` must
    make that call return.
    """

    _listen: Callable[[bool, bool], None]

    def __init__(self, limit: int, wake: Callable[[], None]) -> None:
        self.unfinished = self.finished = 0
        """These two count the tasks other than urgent ones."""
        self.blocked = 0
        """The tasks that are waiting for another worker."""
        self._limit, self._wake = limit, wake
        self._lock = reentry.lock
        self._changed = threading.Condition(self._lock)
        self._next_leader = threading.Lock()
        self._threads: set[_PoolThread] = set()
        self._starting: set[_PoolThread] = set()
        self._urgent: deque[_Queued] = deque()
        self._queues: dict[int, deque[_Queued]] = {}
        self._started: Counter[int] = Counter()
        self._running = self._idle = 0
        self._leader: _PoolThread | None = None
        self._leader_tasks = 0
        self._leader_is_busy = self._follower_sleeps = self._stopped = False

    def start(self, listen: Callable[[bool, bool], None]) -> None:
        self._listen = listen
        self._start_thread()

    def add(self, task: Task, depth: int = URGENT, completes: Hashable = None) -> None:
        """Queue a task. Unless this is called inside `listen`, call `wake` afterwards.

        Nothing inside the task may wait for a future whose key is `completes`.
        """
        if depth == URGENT:
            self._urgent.append((task, completes))
            return
        with self._lock:
            self._queues.setdefault(depth, deque()).append((task, completes))
            self.unfinished += 1

    def is_starting_this_thread(self) -> bool:
        """A finalizer may run on a new thread before `threading` knows which thread that is."""
        if not self._starting:
            return False
        me = thread_being_started()
        return any(thread is me for thread in self._starting.copy())

    def disown(self) -> None:
        """A child that a handler has forked must not go on to serve its parent's calls."""
        self._stopped = True

    def stop(self, seconds: float) -> None:
        """Drop the queued tasks, and give running ones `seconds`. Nobody listens afterwards."""
        with self._lock:
            self._stopped = True
            self._changed.notify_all()
        self._wake()
        deadline = clock.monotonic() + seconds
        for _ in range(2):  # the second time, for a thread that one of the others was starting
            for thread in self._threads.copy() - {threading.current_thread()}:
                thread.join(max(0, deadline - clock.monotonic()))
        while (leader := self._leader) and not self._leader_is_busy and leader.is_alive():
            leader.join(0.01)
        with self._lock:  # the tasks are freed outside the lock, since that may run user code
            dropped = self._urgent, self._queues
            self._urgent, self._queues = deque(), {}
        del dropped

    def _start_thread(self) -> None:
        """Call this without the lock. It waits for the thread, where a finalizer may need that."""
        thread = _PoolThread(self)
        self._starting.add(thread)
        with self._lock:
            self._idle += 1
        try:
            thread.start()
        except RuntimeError:  # no more threads: make do with those we have
            self._starting.discard(thread)
            with self._lock:
                self._idle -= 1
        else:
            self._threads.add(thread)

    def _follow(self, me: _PoolThread) -> bool:
        """Wait to become the leader. False if this thread is no longer needed."""
        if self._stopped:
            return False
        while not self._next_leader.acquire(timeout=_IDLE_SECONDS):
            with self._lock:
                if self._idle > 1:
                    self._idle -= 1
                    return False
        try:
            with self._lock:
                seen, checks = -1, 0
                while not self._stopped and self._leader:
                    unchanged = self._leader_tasks == seen
                    if unchanged and self._leader_is_busy:
                        break
                    seen, checks = self._leader_tasks, checks + 1 if unchanged else 0
                    self._follower_sleeps = checks > _CHECKS_BEFORE_SLEEP
                    self._changed.wait(None if self._follower_sleeps else _CHECK_SECONDS)
                if self._stopped:
                    return False
                self._leader, self._leader_is_busy, self._follower_sleeps = me, False, False
                self._idle -= 1
                needs_follower = not self._idle
            if needs_follower:
                self._start_thread()
            return True
        finally:
            self._next_leader.release()

    def _work(self, me: _PoolThread) -> None:
        """Run tasks, and listen while leading. Returns when there is neither to do."""
        since_listening = 0
        while not self._stopped:
            with self._lock:
                leading = self._leader is me
                overdue = leading and since_listening >= _LISTEN_EVERY
                task, completes = _NO_TASK if overdue else self._take(me)
                if not task and not leading:
                    self._idle += 1
                    return
            try:
                if task:
                    if depth() != me.depth + 1:
                        _depth.set(me.depth + 1)
                    this_thread.completes, this_thread.is_between_tasks = completes, False
                    task()
                else:
                    room = self.blocked > 0 or self.unfinished < _MOST_QUEUED
                    self._listen(not overdue, room)
            except BaseException:
                _log.exception("an RPC thread met an error of its own")
            since_listening = since_listening + 1 if task else 0
            if task:
                del task  # before it counts as finished, since it may hold references
                this_thread.is_between_tasks = True
                self._finish(me)

    def _take(self, me: _PoolThread) -> tuple[Task | None, Hashable]:
        if self._urgent:
            task, me.depth = self._urgent.popleft(), URGENT
        elif self._queues and self._running < self._limit:
            open_depths = [
                d for d in self._queues if self._started[d] < _MOST_STARTED + self._limit
            ]
            if not open_depths:
                return _NO_TASK
            me.depth = max(open_depths)
            task = self._queues[me.depth].popleft()
            if not self._queues[me.depth]:
                del self._queues[me.depth]
            self._running += 1
            self._started[me.depth] += 1
        else:
            return _NO_TASK
        if self._leader is me:
            self._leader_tasks += 1
            self._leader_is_busy = True
            if self._follower_sleeps:
                self._follower_sleeps = False
                self._changed.notify()
        return task

    def _finish(self, me: _PoolThread) -> None:
        with self._lock:
            if me.depth != URGENT:
                self._running -= 1
                self._started[me.depth] -= 1
                if me.depth and not self._started[me.depth]:  # or a long chain would leak keys
                    del self._started[me.depth]
                self.unfinished -= 1
                self.finished += 1
            if self._leader is me:
                self._leader_is_busy = False

    @contextlib.contextmanager
    def _while_blocked(self, me: _PoolThread) -> Iterator[None]:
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
