"""This worker's references, and the control messages that keep their owners' tables right."""

from __future__ import annotations

import contextlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from zmqdist.base import clock
from zmqdist.base.units import Timeout
from zmqdist.rpc.core.control import ControlSender, Dispatcher
from zmqdist.rpc.core.current import Current
from zmqdist.rpc.core.future import Future
from zmqdist.rpc.core.scope import Scopes
from zmqdist.rpc.core.workers import Peer, Workers
from zmqdist.rpc.rref.table import Entry, ForkData, Id, OwnerTable

_IN_FLIGHT_SECONDS = 5.0  # by then, whatever a dead worker did send has been read

T = TypeVar("T")
Function = Callable[..., Any]
Args = Sequence[Any]
Kwargs = Mapping[str, Any]


class Caller(ControlSender, Protocol):
    """What references need of the agent's client."""

    def seconds_for(self, timeout: Timeout) -> float: ...

    def call_async(
        self, to: Peer, function: Function, args: Args, kwargs: Kwargs, seconds: float
    ) -> Future[Any]: ...

    def call_remote(
        self, to: Peer, function: Function, args: Args, kwargs: Kwargs, seconds: float
    ) -> Any: ...

    def call_sync(
        self,
        to: Peer,
        function: Function,
        args: Args,
        kwargs: Kwargs,
        seconds: float,
        urgent: bool = False,
    ) -> Any: ...


class Reference:
    """What an `RRef` holds: an `entry` on the owner, and a `fork` on any other worker."""

    entry: Entry | None = None
    fork: Id | None = None
    creation: Future[None] | None = None
    """On the worker that called `remote`, the future of that call."""
    methods: frozenset[str] = frozenset()
    """Those that the object is known to have."""

    def __init__(self, context: RRefContext, owner: Peer, id: Id) -> None:
        self.context, self.owner, self.id = context, owner, id

    def __del__(self) -> None:
        if self.fork:
            self.context.dropped.append(ForkData(self.owner.rank, self.id, self.fork))


class AddFork(NamedTuple):
    """A control message to an owner: `holder` is about to be sent this fork."""

    reference: Reference
    fork: Id
    holder: int


class DropForks(NamedTuple):
    """A control message to an owner: these forks, each with its object's id, are gone."""

    forks: list[tuple[Id, Id]]


class DropUnlessHeld(NamedTuple):
    """A control message from an owner: this fork's sender has died, so drop it unless it came."""

    data: ForkData


class RRefContext:
    def __init__(
        self, workers: Workers, caller: Caller, scopes: Scopes, dispatcher: Dispatcher
    ) -> None:
        self.workers, self.caller, self.scopes = workers, caller, scopes
        self.table = OwnerTable(workers.me.rank)
        self.held: set[Id] = set()
        """The forks that this worker holds."""
        self.dropped: deque[ForkData] = deque()
        """The forks whose owners have yet to be told. Finalizers add them, so there is no lock."""
        self._doubtful: list[tuple[float, ForkData, int]] = []
        dispatcher.register(AddFork, self._on_add_fork)
        dispatcher.register(DropForks, self._on_drop_forks)
        dispatcher.register(DropUnlessHeld, self._on_drop_unless_held)

    def own(self, value: object) -> Reference:
        """A reference to a local object."""
        reference = self.receive(ForkData(self.workers.me.rank, self.table.new_id(), None))
        assert reference.entry
        reference.entry.value.set_result(value)
        return reference

    def receive(self, data: ForkData) -> Reference:
        """The reference that a message has brought."""
        reference = Reference(self, self.workers.peers[data.owner], data.id)
        if reference.owner is self.workers.me:
            reference.entry = self.table.entry(data.id)
            if data.fork:  # it came in a reply, and the fork only kept the object until now
                self.table.drop_fork(data.id, data.fork)
        else:
            assert data.fork
            reference.fork = data.fork
            self.held.add(data.fork)
        return reference

    def fork(
        self, references: list[Reference], to: Peer, kept_until_answered: bool
    ) -> tuple[list[ForkData], list[Future[Any]]]:
        """Prepare references for a message to `to`.

        Returns what the message carries, and the owners' confirmations, which must all be done
        before it leaves. If the sender keeps its references until the message has been answered,
        those that go to their owner need no fork.
        """
        if any(reference.context is not self for reference in references):
            raise RuntimeError("an RRef from before the last shutdown cannot be sent")
        forks, confirmations = [], []
        for reference in references:
            owner = reference.owner
            fork = None if kept_until_answered and owner is to else self.table.new_id()
            if fork and reference.entry:
                self.table.add_fork(reference.entry, fork, to.rank)
            elif fork:
                message = AddFork(reference, fork, to.rank)
                confirmations.append(self.caller.send_control(owner, message))
            forks.append(ForkData(owner.rank, reference.id, fork))
        return forks, confirmations

    def drop_unsent(self, forks: list[ForkData]) -> None:
        self.dropped.extend(data for data in forks if data.fork)

    def forget_worker(self, rank: int) -> None:
        due = clock.monotonic() + _IN_FLIGHT_SECONDS
        self._doubtful += [(due, *each) for each in self.table.forget(rank)]

    def has_updates(self, now: float) -> bool:
        return bool(self.dropped) or any(due <= now for due, _, _ in self._doubtful[:1])

    def send_updates(self) -> None:
        """Tell owners about dropped forks, and ask holders about doubtful ones."""
        with contextlib.suppress(RuntimeError):  # RPC has been shut down, which frees everything
            self._tell_owners()
            self._ask_holders()

    def _tell_owners(self) -> None:
        by_owner: defaultdict[int, list[tuple[Id, Id]]] = defaultdict(list)
        for data in _drain(self.dropped.popleft):
            assert data.fork
            self.held.discard(data.fork)
            by_owner[data.owner].append((data.id, data.fork))
        for owner, forks in by_owner.items():
            self.caller.send_control(self.workers.peers[owner], DropForks(forks))

    def _ask_holders(self) -> None:
        for due, data, holder in _drain(lambda: self._doubtful.pop(0)):
            if due > clock.monotonic():
                self._doubtful.insert(0, (due, data, holder))
                break
            self.caller.send_control(self.workers.peers[holder], DropUnlessHeld(data))

    def _on_add_fork(self, message: AddFork) -> None:
        assert message.reference.entry
        self.table.add_fork(message.reference.entry, message.fork, message.holder)

    def _on_drop_forks(self, message: DropForks) -> None:
        for id, fork in message.forks:
            self.table.drop_fork(id, fork)

    def _on_drop_unless_held(self, message: DropUnlessHeld) -> None:
        if message.data.fork not in self.held:
            self.dropped.append(message.data)


current_context: Current[RRefContext] = Current()


def _drain(pop: Callable[[], T]) -> Iterator[T]:
    """Pop until nothing is left, although other threads may be popping too."""
    with contextlib.suppress(IndexError):
        while True:
            yield pop()
