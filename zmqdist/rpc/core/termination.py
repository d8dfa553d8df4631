"""Detects that no call is under way on any worker, including calls that handlers have started.

A waiting worker polls every worker for the number of calls that it has begun and served. A worker
answers only once it is waiting too and is idle. If two polls in a row give the same counts, there
was a moment between them when no worker was busy and no call was on its way. After that moment
nothing can start a call.

The first worker to find this out tells the others. They might not find it out for themselves,
because that worker may go on to make new calls.

`sync_rpc` can be called many times, so the waits are numbered, starting from 1.
"""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from zmqdist.base import clock
from zmqdist.errors import DistTimeoutError, PeerFailedError, name_ranks
from zmqdist.rpc.core.calls import Calls
from zmqdist.rpc.core.control import ControlSender, Dispatcher
from zmqdist.rpc.core.future import Future
from zmqdist.rpc.core.thread_pool import ThreadPool
from zmqdist.rpc.core.workers import Workers
from zmqdist.rpc.functions import DeferredResult

_TERMINATED = -1  # in place of a count, from a worker that knows that this wait is over


class CountCalls(NamedTuple):
    """A control message: reply with your count once you are in this wait, and are idle."""

    wait: int


class Terminated(NamedTuple):
    """A control message: this wait is over."""

    wait: int


class TerminationDetector:
    def __init__(
        self,
        workers: Workers,
        calls: Calls,
        pool: ThreadPool,
        sender: ControlSender,
        dispatcher: Dispatcher,
    ) -> None:
        self._workers, self._calls, self._pool, self._sender = workers, calls, pool, sender
        # The numbers of the last wait that this worker has entered, left, and known to be over.
        self._entered = self._left = self._over = 0
        self._unanswered: deque[tuple[int, Future[int]]] = deque()
        dispatcher.register(CountCalls, self._on_count_calls)
        dispatcher.register(Terminated, self._on_terminated)

    def wait(self, seconds: float) -> None:
        """Return once every live worker has called this, and no call is under way."""
        deadline = clock.monotonic() + seconds
        self._entered = self._left + 1
        before, counts = None, self._poll(deadline, seconds)
        while counts != before and _TERMINATED not in counts.values():
            before, counts = counts, self._poll(deadline, seconds)
        self._left = self._entered
        if self._over < self._left:
            for peer in self._workers.peers:
                self._sender.send_control(peer, Terminated(self._left))
        self._on_terminated(Terminated(self._left))

    def has_unanswered_polls(self) -> bool:
        return bool(self._unanswered and self._entered)

    def answer_polls(self) -> None:
        """Answer those that can be answered by now."""
        calls, pool = self._calls, self._pool
        for _ in range(len(self._unanswered)):
            try:
                number, future = self._unanswered.popleft()
            except IndexError:
                return
            count = calls.begun + pool.finished
            idle = (
                not calls.awaited and not pool.unfinished and count == calls.begun + pool.finished
            )
            if number <= self._over:
                future.set_result(_TERMINATED)
            elif number <= self._entered and idle:
                future.set_result(count)
            else:
                self._unanswered.append((number, future))

    def _on_count_calls(self, message: CountCalls) -> DeferredResult:
        future: Future[int] = Future()
        self._unanswered.append((message.wait, future))
        self.answer_polls()
        return DeferredResult(future)

    def _on_terminated(self, message: Terminated) -> None:
        self._over = max(self._over, message.wait)
        self.answer_polls()

    def _poll(self, deadline: float, seconds: float) -> dict[int, int]:
        """Each live worker's count, by rank."""
        message = CountCalls(self._entered)
        answers = {
            peer.rank: self._sender.send_control(peer, message, deadline - clock.monotonic())
            for peer in self._workers.peers
        }
        counts = {}
        for rank, answer in answers.items():
            answer._await(None)
            if _is_late(answer):
                late = [rank for rank, answer in answers.items() if _is_late(answer)]
                problem = f"{name_ranks(late)} did not shut down, or had calls under way"
                raise DistTimeoutError(
                    f"RPC shutdown timed out after {seconds:g} s: {problem}", late
                )
            if not isinstance(answer._error, PeerFailedError):  # a dead worker makes no calls
                counts[rank] = answer.value()
            if counts.get(rank) == _TERMINATED:
                break
        return counts


def _is_late(answer: Future[int]) -> bool:
    return not answer.done() or isinstance(answer._error, DistTimeoutError)
