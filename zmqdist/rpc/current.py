"""This process's agent, and the scope that its calls are made in."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from zmqdist.rpc.agent import Agent

agent: Agent | None = None


def require() -> Agent:
    if agent is None:
        raise not_initialized()
    return agent


def not_initialized() -> RuntimeError:
    return RuntimeError(
        "RPC has not been initialized, or has been shut down; call init_rpc() first"
    )


class Scope(Protocol):
    """Follows calls from worker to worker: an autograd context, as far as RPC knows of it.

    It is pickled into each call, and the handler runs inside what that unpickles to.
    """

    creator: int
    closed: bool

    def reduce_tensor(self, tensor: Any) -> tuple[Any, ...]:
        """How to pickle a tensor that requires a gradient."""

    def call_begins(self, worker: int) -> None: ...

    def call_ends(self) -> None: ...


scope: ContextVar[Scope | None] = ContextVar("zmqdist.rpc.scope", default=None)
