"""The future of an RPC."""

from __future__ import annotations

import contextvars
import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from zmqdist.base import futures
from zmqdist.rpc.core import thread_pool
from zmqdist.rpc.core.torch_future import TorchFuture
from zmqdist.rpc.error_classes import also_as

T = TypeVar("T")


class Future(futures.Future[T]):
    """The result of an `rpc_async`. Call `wait()`, chain with `then()`, or `await` it.

    A handler that waits for one of these lets its worker run other calls meanwhile. `Future()`
    makes one to complete by hand, for an `async_execution` handler to return.
    `torch.futures.wait_all` and `collect_all` accept it.

    Example:
        >>> future = rpc.rpc_async("worker1", pow, (2, 5))
        >>> future.then(lambda done: done.value() + 1).wait()
        33
    """

    _for_torch: TorchFuture | None = None

    def _pybind11_conduit_v1_(self, *request: object) -> object:
        """Torch's C++ functions ask this of an argument that is not of the class they expect.

        The answer is that of a torch future which follows this one. So a future costs nothing more
        until it is passed to torch, and need not be of a class that only exists with torch.
        """
        if "torch" not in sys.modules:
            return None
        with self._guard:
            is_new = self._for_torch is None
            follower = self._for_torch = self._for_torch or TorchFuture()
        if is_new:
            self.add_done_callback(lambda done: follower.complete(done._value, done._error))
        return follower.future._pybind11_conduit_v1_(*request)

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
        run = callback if chained is None else functools.partial(_run_chained, callback)
        super()._attach(lambda done: context.run(run, done), chained)

    def _try_complete(self, value: Any, error: BaseException | None) -> None:
        """Complete, unless a timeout or a failure has done so first."""
        try:
            steps = self._settle(value, error)
        except RuntimeError:
            return
        if steps:
            self._run_callbacks(steps)


def _run_chained(callback: Callable[[Any], object], done: Future[Any]) -> object:
    """In torch, whatever a callback of `then` raises becomes a `RuntimeError`."""
    try:
        return callback(done)
    except Exception as error:
        raise also_as(RuntimeError, error) from error.__cause__
