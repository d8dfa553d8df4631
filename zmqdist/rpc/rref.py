"""A reference to an object that lives on one worker."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

from zmqdist.base.units import Timeout
from zmqdist.errors import DistTimeoutError
from zmqdist.rpc import current, failures
from zmqdist.rpc.functions import Later, run
from zmqdist.rpc.future import Future
from zmqdist.rpc.references import Entry, Id, Ticket
from zmqdist.rpc.workers import WorkerInfo

if TYPE_CHECKING:
    from zmqdist.rpc.agent import Agent

T = TypeVar("T")


class RRef(Generic[T]):
    """Comes from `remote`, or from `RRef(value)` for an object that this worker owns.

    Pass it in any call's arguments or result. The object is freed when the last RRef to it goes::

        table = rpc.remote("server", dict)
        table.rpc_sync().update(a=1)
        table.to_here()  # {"a": 1}
    """

    _fork: Id | None = None
    _entry: Entry | None = None
    _creation: Future[None] | None = None

    def __init__(self, value: T, type_hint: object = None) -> None:
        agent = current.require()
        entry = agent.references.entry(agent.references.new_id())
        entry.value.set_result(value)
        self._agent, self._owner, self._id, self._entry = agent, agent.roster.me, entry.id, entry

    @classmethod
    def _admit(cls, agent: Agent, ticket: Ticket) -> RRef[Any]:
        rref = cls.__new__(cls)
        rref._agent, rref._owner, rref._id = agent, agent.roster.peers[ticket.owner], ticket.id
        if rref.is_owner():
            rref._entry = agent.references.entry(ticket.id)
            if ticket.fork:  # it came in a reply, and the fork only kept it until now
                agent.references.drop_fork(ticket.id, ticket.fork)
        else:
            assert ticket.fork
            rref._fork = ticket.fork
            agent.references.held.add(ticket.fork)
        return rref

    def __del__(self) -> None:
        if self._fork:
            self._agent.references.dropped.append(Ticket(self._owner.rank, self._id, self._fork))

    def to_here(self, timeout: Timeout = -1) -> T:
        """A copy of the object, once it has been made. The owner gets the object itself."""
        seconds = self._agent.seconds_for(timeout)
        if self.is_owner():
            return self._local(seconds)
        self._raise_if_never_made()
        value: T = self._agent.call_blocking(self._owner, _fetch, (self,), {}, seconds, urgent=True)
        return value

    def local_value(self) -> T:
        """The object itself, once it has been made. Only its owner can have that."""
        if not self.is_owner():
            raise RuntimeError(f"local_value() is for the owner, {self._owner}; use to_here()")
        return self._local(math.inf)

    def owner(self) -> WorkerInfo:
        return self._owner.info

    def owner_name(self) -> str:
        return self._owner.info.name

    def is_owner(self) -> bool:
        return self._owner is self._agent.roster.me

    def confirmed_by_owner(self) -> bool:
        """Whether the owner is known to have listed this reference."""
        made = self._creation
        return self.is_owner() or made is None or (made.done() and made._error is None)

    def rpc_sync(self, timeout: Timeout = -1) -> Any:
        """`rref.rpc_sync().method(x)` calls the object's method on its owner."""
        return _Proxy(self, self._agent.call_blocking, timeout)

    def rpc_async(self, timeout: Timeout = -1) -> Any:
        """The same, returning a future."""
        return _Proxy(self, self._agent.call, timeout)

    def remote(self, timeout: Timeout = -1) -> Any:
        """The same, returning an RRef."""
        return _Proxy(self, self._agent.create, timeout)

    def __repr__(self) -> str:
        return f"<RRef {self._id[0]}.{self._id[1]} owned by {self.owner_name()!r}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("an RRef can be pickled only as part of an RPC's arguments or result")

    def __copy__(self) -> RRef[T]:
        return self

    def __deepcopy__(self, memo: object) -> RRef[T]:
        return self

    def _local(self, seconds: float) -> T:
        assert self._entry
        self._raise_if_never_made()
        if not self._entry.value._await(seconds):
            problem = f"{self!r} was not made within {seconds:g} s"
            raise DistTimeoutError(problem, [self._owner.rank])
        if (failure := self._entry.value._error) is not None:
            raise failures.duplicate(failure)
        value: T = self._entry.value.value()
        return value

    def _raise_if_never_made(self) -> None:
        if self._creation and self._creation._error is not None:
            raise failures.duplicate(self._creation._error)


def _fetch(rref: RRef[Any]) -> Later:
    assert rref._entry
    return Later(rref._entry.value)


def _invoke(rref: RRef[Any], method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return run(getattr(rref.local_value(), method), args, kwargs)


class _Proxy:
    def __init__(self, rref: RRef[Any], how: Callable[..., Any], timeout: Timeout) -> None:
        self.__target = rref, how, rref._agent.seconds_for(timeout)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method == "_Proxy__target":
            raise AttributeError(method)
        rref, how, seconds = self.__target

        def call(*args: Any, **kwargs: Any) -> Any:
            rref._raise_if_never_made()
            return how(rref._owner, _invoke, (rref, method, args, kwargs), {}, seconds)

        return call
