"""What an asynchronous call returns."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any, NoReturn

from shm.core import Request
from shm.requests import Message, details
from zmqdist.base.futures import Future, run_postponed_callbacks
from zmqdist.errors import DistTimeoutError
from zmqdist.process_group import object_messages
from zmqdist.process_group.callbacks import CallbackScope

_UNREAD = object()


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

    _last_chain: list[object] | None = None
    """Stands for the futures that lead from this work to the callback that was attached last."""

    def is_success(self) -> bool:
        """Return whether the operation has completed without an error."""
        return self.is_completed() and self.exception() is None

    _object: Any = _UNREAD

    def result(self) -> Any:
        """Wait as `wait` does, and then return the list of the arrays that were written.

        For `irecv_value` it returns the object, and for `isend_value` None.
        """
        self.wait()
        return self._value()

    def _value(self) -> Any:
        if self._object is _UNREAD:
            if type(results := self._results()) is not tuple or not self._is_message:
                return results
            self._object = object_messages.decode(results[1], [])
        return self._object

    def get_future(self) -> Future[Any]:
        """Return a future for `result`. Its callbacks run on the group's background thread.

        A callback may wait for other work. It may start collectives on the group only if it is
        attached before the group's next collective, and gets `DistBackendError` otherwise.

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
        self._depth, self._mark = 0, object()

    def __await__(self) -> Generator[Any, None, Any]:
        import asyncio

        if not self.done():
            self._work._hooks.raise_if_forked()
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

    def _attach(self, callback: Callable[[Any], object], chained: Future[Any] | None) -> None:
        super()._attach(self._in_scope(callback, chained), chained)

    def _in_scope(self, callback: Callable[[Any], object], chained: Any) -> Callable[[Any], object]:
        """A chain's callbacks run depth first, so only the last chain can be added to in order."""
        work, depth = self._work, self._depth
        chain = work._last_chain = work._last_chain or []
        is_in_order = not depth or chain[depth - 1 : depth] == [self._mark]
        if is_in_order:
            chain[depth:] = [] if chained is None else [chained._mark]
        if chained is not None:
            chained._depth = depth + 1
        return CallbackScope(work, callback, is_in_order).run

    def _await(self, seconds: float | None) -> bool:
        if not self._work._await(seconds):
            return False
        run_postponed_callbacks()
        if self.done():
            return True
        communicator = self._work._hooks
        communicator.raise_if_forked()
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
        try:
            self._value, self._error = self._work._value(), self._work.exception()
        except Exception as error:  # from unpickling an object
            self._error = error
        return True

    def _settle(self, value: Any, error: BaseException | None) -> NoReturn:
        raise RuntimeError("only the operation itself can complete this future")

    def _attach(self, callback: Callable[[Any], object], chained: Future[Any] | None) -> None:
        step = self._in_scope(callback, chained), chained

        def call_back() -> None:
            self.done()
            self._run_callbacks([step])

        if not self._work._add_callback(call_back):
            call_back()
