"""A scope is an autograd context, as far as RPC knows of one. It follows calls between workers."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from zmqdist.base.futures import Future
from zmqdist.rpc.core.control import Dispatcher
from zmqdist.rpc.functions import DeferredResult


class Scope(Protocol):
    """It is pickled into each call, and the handler runs inside whatever that unpickles to."""

    creator: int
    closed: bool

    def reduce_tensor(self, tensor: Any) -> tuple[Any, ...] | None:
        """How to pickle a tensor that requires a gradient; None for the usual way."""

    def backward(self, root: Any) -> None:
        """Run a backward pass from a tensor of this worker."""

    def call_begins(self, worker: int) -> None: ...

    def call_ends(self) -> None: ...

    def close(self) -> Future[None] | None:
        """Free the scope here. A future, if any, says when the workers it has called have too."""


current_scope: ContextVar[Scope | None] = ContextVar("zmqdist.rpc.scope", default=None)


class CloseScope(NamedTuple):
    """A control message: the scope has been left, so free your part of it."""

    id: int


class Scopes(dict[int, Any]):
    """The scopes that are open on this worker, by id."""

    def __init__(self, worker: str, dispatcher: Dispatcher) -> None:
        self._worker = worker
        dispatcher.register(CloseScope, self._on_close)

    def find(self, id: int) -> Any:
        scope = self.get(id)
        if scope is None:
            raise RuntimeError(
                f"there is no autograd context {id!r} on {self._worker}: "
                "it has been left, or no call inside it has come here"
            )
        return scope

    def forget_worker(self, rank: int) -> None:
        """A worker that has gone will never close the scopes that it created."""
        for id, scope in list(self.items()):
            if scope.creator == rank:
                scope.closed = True
                self.pop(id, None)

    def _on_close(self, message: CloseScope) -> DeferredResult | None:
        scope = self.get(message.id)
        closed = scope.close() if scope else None
        return DeferredResult(closed) if closed else None
