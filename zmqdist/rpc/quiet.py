"""Waits until the whole job is quiet, calls started by handlers included.

A worker asks every other for its count of calls. Each answers only once it is waiting too and has
nothing to do. If two such surveys in a row give the same counts, there was a moment between them
when nobody was working and no call was on its way, and after that nothing can start one.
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

_FOUND_QUIET = -1  # an answer from a worker that has been through this wait already


class Quiet:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._entered = self._passed = 0
        self._questions: deque[tuple[int, Future[int]]] = deque()

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        self._entered = self._passed + 1
        before, counts = None, self._survey(deadline, seconds)
        while counts != before and _FOUND_QUIET not in counts.values():
            before, counts = counts, self._survey(deadline, seconds)
        self._passed = self._entered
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
            if number <= self._passed:
                future.set_result(_FOUND_QUIET)
            elif number <= self._entered and idle:
                future.set_result(count)
            else:
                self._questions.append((number, future))

    def _survey(self, deadline: float, seconds: float) -> dict[int, int]:
        agent = self._agent
        answers = {
            p.rank: agent.call_urgently(p, _count, self._entered) for p in agent.roster.peers
        }
        counts = {}
        for rank, answer in answers.items():
            if not answer._await(max(0, deadline - time.monotonic())):
                late = [rank for rank, answer in answers.items() if not answer.done()]
                problem = f"{name_ranks(late)} did not shut down, or had calls under way"
                raise DistTimeoutError(
                    f"RPC shutdown timed out after {seconds:g} s: {problem}", late
                )
            if not isinstance(answer._error, PeerFailedError):  # one that has gone is quiet
                counts[rank] = answer.value()
            if counts.get(rank) == _FOUND_QUIET:
                break
        return counts


def _count(number: int) -> Later:
    return Later(current.require().quiet.ask(number))
