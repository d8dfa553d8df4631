"""The future of an RPC."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Any, TypeVar

from zmqdist import futures
from zmqdist.rpc import crew

T = TypeVar("T")


class Future(futures.Future[T]):
    """What `rpc_async` returns. Call `wait()`, chain with `then()`, or `await` it.

    A handler that waits for one makes room for other calls meanwhile.
    """

    def _blank(self) -> Future[Any]:
        return Future()

    def _await(self, seconds: float | None) -> bool:
        if self.done():
            return True
        with crew.blocking():
            return super()._await(seconds)

    def _follow(self, callback: Callable[[Any], object], chained: Any) -> None:
        """A callback's own calls belong to the autograd context that it was added in."""
        context = contextvars.copy_context()
        super()._follow(lambda done: context.run(callback, done), chained)

    def _offer(self, value: Any, error: BaseException | None) -> None:
        """Complete, unless a timeout or a failure has done so first."""
        try:
            steps = self._settle(value, error)
        except RuntimeError:
            return
        if steps:
            self._take(steps)
