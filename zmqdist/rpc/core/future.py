"""The future of an RPC."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import sys
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from zmqdist.base import futures
from zmqdist.base.error_classes import also_as
from zmqdist.private.pybind11 import StandIn
from zmqdist.rpc.core import reentry, thread_pool
from zmqdist.rpc.core.current import inherited
from zmqdist.rpc.core.torch_future import TorchFuture

T = TypeVar("T")


class Future(futures.Future[T], StandIn):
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
    _key: Hashable = None
    """Names the call or the object that it follows from; see `ThreadPool.add`."""
    _forks = 0
    """How many times a process that was running RPC has forked, on the way to this one."""

    def __init__(self) -> None:
        super().__init__()
        self._guard, self._forks_before = reentry.lock, Future._forks

    def done(self) -> bool:
        """Return whether the future has a value or an exception."""
        if self._forks_before != Future._forks:
            self._forks_before, self._for_torch = Future._forks, None
            with contextlib.suppress(RuntimeError):  # it was done before the fork
                self._settle(None, inherited())  # its callbacks are the parent's to run
        return self._callbacks is None

    @staticmethod
    def _disown_all() -> None:
        """In a forked child, fail the pending futures, since the parent's threads complete them."""
        Future._forks += 1

    def _original(self) -> Any:
        """A torch future which follows this one. It is made only when this is passed to torch."""
        if "torch" not in sys.modules:
            return None
        if not self.done():
            self._refuse_if_reentered()  # torch may be about to wait
        with self._guard:
            is_new = self._for_torch is None
            follower = self._for_torch = self._for_torch or TorchFuture()
        if is_new:
            self.add_done_callback(lambda done: follower.complete(done._value, done._error))
        return follower.future

    def _new_chained(self) -> Future[Any]:
        chained: Future[Any] = Future()
        chained._key = None if self.done() else self._key
        return chained

    def _refuse_if_reentered(self) -> None:
        if reentry.is_reentered() or (self._key and self._key == reentry.this_thread.completes):
            raise reentry.refusal()

    def _await(self, seconds: float | None) -> bool:
        if self.done():
            return True
        self._refuse_if_reentered()
        with thread_pool.blocking():
            return super()._await(seconds)

    def _attach(self, callback: Callable[[Any], object], chained: Any) -> None:
        """A callback's own calls belong to the autograd context that it was added in."""
        self.done()  # which fails a future that a forked child has inherited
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
