"""Control messages: the requests that the parts of RPC make of their twins on other workers.

A control message is a small picklable class, defined beside the part that handles it. That part
registers a handler for the class with the worker's `Dispatcher`, and the sender passes an instance
to `send_control`. The handler's result is the reply.

Control messages do not wait for a free thread, belong to no autograd context, and do not delay
`shutdown`.
"""

import math
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from zmqdist.rpc.core.future import Future
from zmqdist.rpc.core.workers import Peer

M = TypeVar("M")


class ControlSender(Protocol):
    def send_control(self, to: Peer, message: object, seconds: float = math.inf) -> Future[Any]:
        """Returns a future for the result of the message's handler."""


class Dispatcher:
    """Passes each control message that arrives to the handler for its class."""

    def __init__(self) -> None:
        self._handlers: dict[type, Callable[[Any], object]] = {}

    def register(self, kind: type[M], handler: Callable[[M], object]) -> None:
        """The handler may return a `DeferredResult` to reply later."""
        self._handlers[kind] = handler

    def dispatch(self, message: object) -> object:
        return self._handlers[type(message)](message)
