"""What an asynchronous call returns."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any, NoReturn

from shm._core import Request
from shm.requests import Message, details
from zmqdist.base.futures import Future
from zmqdist.errors import DistTimeoutError


class Work(Request):
    """An asynchronous operation that is under way. Leave its arrays alone until it has completed.

    `isend`, `irecv` and every collective with `async_op=True` return one. `wait` and `is_completed`
    move the operation along in the calling thread. If nobody calls them, a background thread does.

    Example:
        >>> gradients = np.ones(2)
        >>> work = dist.all_reduce(gradients, async_op=True)  # on two ranks
        >>> work.wait()
        True
        >>> gradients
        array([2., 2.])
    """

    def is_success(self) -> bool:
        """Return whether the operation has completed without an error."""
        return self.is_completed() and self.exception() is None

    def result(self) -> list[Any]:
        """Wait as `wait` does, and then return the list of the arrays that were written."""
        self.wait()
        return self._results()

    def get_future(self) -> Future[list[Any]]:
        """Return a future for `result`. Its callbacks run on the group's background thread.

        A callback may start collectives, and may wait for other work. Attach it before the group's
        next call, so that its collectives take the same place in the order on every rank.

        Example:
            >>> future = dist.all_reduce(np.ones(2), async_op=True).get_future()  # on two ranks
            >>> future.then(lambda done: done.value()[0] / 2).wait()
            array([1., 1.])
        """
        return _WorkFuture(self)

    def source_rank(self) -> int:
        """Return the group rank that a completed receive came from.

        Raises:
            ValueError: This is not a receive, or it has not completed.
        """
        request = details(self)
        if not isinstance(request, Message):
            raise ValueError("only a receive has a source rank")
        if request.operation == "send" or request.peer is None:
            raise ValueError("only a receive that has completed has a source rank")
        return request.peer

    def _source_rank(self) -> int:
        return self.source_rank()


class _ChainedFuture(Future[Any]):
    """A future that follows from a `Work`. Waiting for it waits for the work, with its timeout."""

    def __init__(self, work: Work) -> None:
        super().__init__()
        self._work = work

    def __await__(self) -> Generator[Any, None, Any]:
        import asyncio

        detector = details(self._work).hooks.detector
        timer = asyncio.get_running_loop().call_later(
            min(detector.seconds, 1e9), detector.expire, self._work
        )
        try:
            return (yield from super().__await__())
        finally:
            timer.cancel()

    def _new_chained(self) -> Future[Any]:
        return _ChainedFuture(self._work)

    def _await(self, seconds: float | None) -> bool:
        if not self._work._await(seconds):
            return False
        if self.done():
            return True
        communicator = details(self._work).hooks
        if seconds is not None or not communicator.is_background_thread():
            # With no limit at all, gevent would take a wait for another thread for a deadlock.
            return super()._await(1e9 if seconds is None else seconds)
        if super()._await(communicator.detector.seconds):
            return True
        raise DistTimeoutError(
            "a callback waited for a future that cannot complete before it returns"
        )


class _WorkFuture(_ChainedFuture):
    """The future of the work itself. It reads the work's state, so making one costs no callback."""

    def done(self) -> bool:
        if not self._work.is_completed():
            return False
        self._value, self._error = self._work._results(), self._work.exception()
        return True

    def _settle(self, value: Any, error: BaseException | None) -> NoReturn:
        raise RuntimeError("only the operation itself can complete this future")

    def _attach(self, callback: Callable[[Any], object], chained: Future[Any] | None) -> None:
        def call_back() -> None:
            self.done()
            self._run_callbacks([(callback, chained)])

        if not self._work._add_callback(call_back):
            call_back()
