"""Waits until the whole job is quiet, calls started by handlers included.

A worker asks every other for its count of calls. Each answers only once it is waiting too and has
nothing to do. If two such surveys in a row give the same counts, there was a moment between them
when nobody was working and no call was on its way, and after that nothing can start one.
Whoever finds that out tells the rest, because its next calls may keep them from finding it too.
"""

from __future__ import annotations

import time
from collections import deque
from typing import TYPE_CHECKING

from zmqdist.errors import DistTimeoutError, PeerFailedError, name_ranks
from zmqdist.rpc import current
from zmqdist.rpc.functions import Later
from zmqdist.rpc.future import Future

if TYPE_CHECKING:
    from zmqdist.rpc.agent import Agent

_FOUND_QUIET = -1  # an answer from a worker that knows that this wait is over


class Quiet:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._entered = self._passed = self._over = 0
        self._questions: deque[tuple[int, Future[int]]] = deque()

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        self._entered = self._passed + 1
        before, counts = None, self._survey(deadline, seconds)
        while counts != before and _FOUND_QUIET not in counts.values():
            before, counts = counts, self._survey(deadline, seconds)
        self._passed = self._entered
        if self._over < self._passed:
            for peer in self._agent.roster.peers:
                self._agent.call_urgently(peer, _over, self._passed)
        self.conclude(self._passed)

    def conclude(self, number: int) -> None:
        self._over = max(self._over, number)
        self.answer()

    def has_questions(self) -> bool:
        return bool(self._questions and self._entered)

    def ask(self, number: int) -> Future[int]:
        future: Future[int] = Future()
        self._questions.append((number, future))
        self.answer()
        return future

    def answer(self) -> None:
        calls, crew = self._agent.calls, self._agent.crew
        for _ in range(len(self._questions)):
            try:
                number, future = self._questions.popleft()
            except IndexError:
                return
            count = calls.begun + crew.finished
            idle = (
                not calls.awaited and not crew.unfinished and count == calls.begun + crew.finished
            )
            if number <= self._over:
                future.set_result(_FOUND_QUIET)
            elif number <= self._entered and idle:
                future.set_result(count)
            else:
                self._questions.append((number, future))

    def _survey(self, deadline: float, seconds: float) -> dict[int, int]:
        agent = self._agent
        answers = {
            peer.rank: agent.call_urgently(
                peer, _count, self._entered, seconds=deadline - time.monotonic()
            )
            for peer in agent.roster.peers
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
            if not isinstance(answer._error, PeerFailedError):  # one that has gone is quiet
                counts[rank] = answer.value()
            if counts.get(rank) == _FOUND_QUIET:
                break
        return counts


def _is_late(answer: Future[int]) -> bool:
    return not answer.done() or isinstance(answer._error, DistTimeoutError)


def _over(number: int) -> None:
    current.require().quiet.conclude(number)


def _count(number: int) -> Later:
    return Later(current.require().quiet.ask(number))
