"""What a worker does by the clock: timeouts, dropped references, and workers that have ended."""

from __future__ import annotations

from functools import partial

from zmqdist.base import clock
from zmqdist.host import folder
from zmqdist.rpc.core import reentry
from zmqdist.rpc.core.calls import Calls
from zmqdist.rpc.core.scope import Scopes
from zmqdist.rpc.core.termination import TerminationDetector
from zmqdist.rpc.core.thread_pool import ThreadPool
from zmqdist.rpc.core.workers import Peer, Workers
from zmqdist.rpc.rref.context import RRefContext

_TICK_SECONDS = 0.02
_TICK_SECONDS_PER_WORKER = 0.0005  # a tick looks at each of them
_TRIM_SECONDS = 1.0


class Housekeeping:
    """Runs on the listening thread. Whatever may block or run user code goes to the thread pool."""

    def __init__(
        self,
        workers: Workers,
        pool: ThreadPool,
        calls: Calls,
        rrefs: RRefContext,
        scopes: Scopes,
        termination: TerminationDetector,
    ) -> None:
        self.due_at = 0.0
        """When `tick` should be called next, on the monotonic clock."""
        self._workers, self._pool, self._calls = workers, pool, calls
        self._rrefs, self._scopes, self._termination = rrefs, scopes, termination
        self._interval = _TICK_SECONDS + _TICK_SECONDS_PER_WORKER * len(workers.peers)
        self._trim_at = 0.0
        self._ended: list[Peer] = []

    def tick(self) -> None:
        now = clock.monotonic()
        self._check_workers()
        self.due_at = now + (_TICK_SECONDS if self._ended else self._interval)
        for call in self._calls.overdue(now):
            self._pool.add(partial(self._calls.time_out, call), completes=call.label)
        if self._rrefs.has_updates(now):
            self._pool.add(self._rrefs.send_updates)
        if self._termination.has_unanswered_polls():
            self._pool.add(self._termination.answer_polls)
        if now >= self._trim_at:
            self._trim_at = now + _TRIM_SECONDS
            self._pool.add(self._trim_loans)

    def _check_workers(self) -> None:
        """A worker that has ended counts as gone one tick later, so its last replies are read."""
        for peer in self._ended:
            peer.gone = True
            # Each call fails in a task of its own, since one's callback may wait for another.
            for call in self._calls.open_to(peer):
                fail = partial(self._calls.end_if_open, call, peer.failure(str(call)))
                self._pool.add(fail, completes=call.label)
            self._pool.add(partial(self._forget, peer))
        me, peers = self._workers.me, self._workers.peers
        self._ended = [p for p in peers if not p.gone and p is not me and p.has_ended()]

    def _trim_loans(self) -> None:
        with reentry.needing_this_thread():  # a lender has a lock of its own
            for peer in self._workers.peers:
                peer.lender.trim()
                peer.borrower.trim()

    def _forget(self, peer: Peer) -> None:
        peer.close()
        self._rrefs.forget_worker(peer.rank)
        self._scopes.forget_worker(peer.rank)
        folder.sweep()
