"""The future of an RPC."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Any, TypeVar

from zmqdist.base import futures
from zmqdist.rpc.core import thread_pool

T = TypeVar("T")


class Future(futures.Future[T]):
    """The result of an `rpc_async`. Call `wait()`, chain with `then()`, or `await` it.

    A handler that waits for one of these lets its worker run other calls meanwhile. `Future()`
    makes one to complete by hand, for an `async_execution` handler to return.

    Example:
        >>> future = rpc.rpc_async("worker1", pow, (2, 5))
        >>> future.then(lambda done: done.value() + 1).wait()
        33
    """

    def _new_chained(self) -> Future[Any]:
        return Future()

    def _await(self, seconds: float | None) -> bool:
        if self.done():
            return True
        with thread_pool.blocking():
            return super()._await(seconds)

    def _attach(self, callback: Callable[[Any], object], chained: Any) -> None:
        """A callback's own calls belong to the autograd context that it was added in."""
        context = contextvars.copy_context()
        super()._attach(lambda done: context.run(callback, done), chained)

    def _try_complete(self, value: Any, error: BaseException | None) -> None:
        """Complete, unless a timeout or a failure has done so first."""
        try:
            steps = self._settle(value, error)
        except RuntimeError:
            return
        if steps:
            self._run_callbacks(steps)
