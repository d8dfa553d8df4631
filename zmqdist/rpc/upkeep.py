"""What an agent does by the clock: timeouts, dropped RRefs, and workers that have ended."""

from __future__ import annotations

import time
from functools import partial
from typing import TYPE_CHECKING

from zmqdist.host import folder
from zmqdist.rpc.workers import Peer

if TYPE_CHECKING:
    from zmqdist.rpc.agent import Agent

_TICK_SECONDS = 0.02
_TICK_SECONDS_PER_WORKER = 0.0005  # a tick looks at each of them
_TRIM_SECONDS = 1.0


class Upkeep:
    """Runs on whichever thread is listening. What may reach a user's code becomes a job."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._tick = _TICK_SECONDS + _TICK_SECONDS_PER_WORKER * len(agent.roster.peers)
        self._tick_at = self._trim_at = 0.0
        self._suspects: list[Peer] = []

    def listen(self, wait: bool, take_requests: bool) -> None:
        now = time.monotonic()
        if now >= self._tick_at:
            self._tick_at = now + self._tick
            wait = False
            self._watch_workers(now)
            self._do_chores(now)
        self._agent.reactor.listen(self._tick_at - now if wait else 0, take_requests)

    def _watch_workers(self, now: float) -> None:
        """One that has ended counts as gone a tick later, so that its last replies are read."""
        agent = self._agent
        for peer in self._suspects:
            peer.gone = True
            for call in agent.calls.open_to(peer):  # a job each: a callback may wait for another
                agent.crew.add(partial(agent.calls.end_if_open, call, peer.failure(str(call))))
            agent.crew.add(partial(self._clear_up_after, peer))
        me, peers = agent.roster.me, agent.roster.peers
        self._suspects = [p for p in peers if not p.gone and p is not me and p.has_ended()]
        if self._suspects:
            self._tick_at = now + _TICK_SECONDS

    def _do_chores(self, now: float) -> None:
        agent = self._agent
        for call in agent.calls.overdue(now):
            agent.crew.add(partial(agent.calls.time_out, call))
        if agent.forks.has_work(now):
            agent.crew.add(agent.forks.work)
        if agent.quiet.has_questions():
            agent.crew.add(agent.quiet.answer)
        if now >= self._trim_at:
            self._trim_at = now + _TRIM_SECONDS
            agent.crew.add(self._trim)

    def _trim(self) -> None:
        """A job, since filling or freeing a large segment takes a while."""
        for peer in self._agent.roster.peers:
            peer.lender.trim()
            peer.borrower.trim()

    def _clear_up_after(self, peer: Peer) -> None:
        agent = self._agent
        peer.close()
        agent.forks.forget(peer)
        for id, scope in list(agent.scopes.items()):
            if scope.creator == peer.rank:
                scope.closed = True
                agent.scopes.pop(id, None)
        folder.sweep()
