"""The messages by which workers keep an owner's list of forks true; see references.py."""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from zmqdist.rpc import current
from zmqdist.rpc.future import Future
from zmqdist.rpc.references import Id, Ticket
from zmqdist.rpc.rref import RRef
from zmqdist.rpc.workers import Peer

if TYPE_CHECKING:
    from zmqdist.rpc.agent import Agent

_IN_FLIGHT_SECONDS = 5.0  # by then, whatever a dead worker did send has been read


class Forks:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._doubtful: list[tuple[float, Ticket, int]] = []

    def export(
        self, rrefs: list[RRef[Any]], to: Peer, kept_until_answered: bool
    ) -> tuple[list[Ticket], list[Future[Any]]]:
        """Tickets for a message, and the listings that must be done before it may leave."""
        agent = self._agent
        if any(rref._agent is not agent for rref in rrefs):
            raise RuntimeError("an RRef from before the last shutdown cannot be sent")
        tickets, listings = [], []
        for rref in rrefs:
            fork = None if kept_until_answered and rref._owner is to else agent.references.new_id()
            if fork and rref._entry:
                agent.references.add_fork(rref._entry, fork, to.rank)
            elif fork:
                listings.append(agent.call_urgently(rref._owner, _list, rref, fork, to.rank))
            tickets.append(Ticket(rref._owner.rank, rref._id, fork))
        return tickets, listings

    def unsent(self, tickets: list[Ticket]) -> None:
        self._agent.references.dropped.extend(ticket for ticket in tickets if ticket.fork)

    def forget(self, worker: Peer) -> None:
        due = time.monotonic() + _IN_FLIGHT_SECONDS
        self._doubtful += [(due, *each) for each in self._agent.references.forget(worker.rank)]

    def has_work(self, now: float) -> bool:
        dropped = self._agent.references.dropped
        return bool(dropped) or any(due <= now for due, _, _ in self._doubtful[:1])

    def work(self) -> None:
        with contextlib.suppress(RuntimeError):  # RPC has been shut down, which frees everything
            self._tell_owners()
            self._ask_holders()

    def _tell_owners(self) -> None:
        agent, references = self._agent, self._agent.references
        by_owner: defaultdict[int, list[tuple[Id, Id | None]]] = defaultdict(list)
        for ticket in _drain(references.dropped.popleft):
            references.held.discard(ticket.fork)
            by_owner[ticket.owner].append((ticket.id, ticket.fork))
        for owner, forks in by_owner.items():
            agent.call_urgently(agent.roster.peers[owner], _drop, forks)

    def _ask_holders(self) -> None:
        agent = self._agent
        for due, ticket, holder in _drain(lambda: self._doubtful.pop(0)):
            if due > time.monotonic():
                self._doubtful.insert(0, (due, ticket, holder))
                break
            agent.call_urgently(agent.roster.peers[holder], _drop_unless_held, ticket)


def _drain(pop: Any) -> Any:
    try:
        while True:
            yield pop()
    except IndexError:
        return


def _list(rref: RRef[Any], fork: Id, holder: int) -> None:
    assert rref._entry
    rref._agent.references.add_fork(rref._entry, fork, holder)


def _drop(forks: list[tuple[Id, Id]]) -> None:
    references = current.require().references
    for id, fork in forks:
        references.drop_fork(id, fork)


def _drop_unless_held(ticket: Ticket) -> None:
    references = current.require().references
    if ticket.fork not in references.held:
        references.dropped.append(ticket)
