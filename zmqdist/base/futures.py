"""A result that another thread will supply."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Generator, Iterable
from typing import Any, Generic, TypeVar

T = TypeVar("T")
U = TypeVar("U")
_log = logging.getLogger(__name__)
_Step = tuple[Callable[[Any], object], "Future[Any] | None"]
"""A callback, and the future that gets its result, if any."""


class Future(Generic[T]):
    """A result that another thread will supply. It has the methods of `torch.futures.Future`.

    It can also be awaited from asyncio. Callbacks run on the thread that completes the future, or
    at once if it is done already.
    """

    def __init__(self) -> None:
        self._pending = threading.Lock()  # held until done; far cheaper than an Event
        self._pending.acquire()
        self._guard = threading.RLock()  # a signal handler may use the future at any point
        self._callbacks: list[_Step] | None = []
        self._value: Any = None
        self._error: BaseException | None = None

    def done(self) -> bool:
        """Return whether the future has a value or an exception."""
        return self._callbacks is None

    def wait(self) -> T:
        """Block until the future is done, and then return its value or raise its exception."""
        self._await(None)
        return self.value()

    def value(self) -> T:
        """Return the value of a future that is done, or raise its exception.

        Raises:
            RuntimeError: The future is not done yet.
        """
        if not self.done():
            raise RuntimeError("the future is not done yet; call wait()")
        if self._error is not None:
            raise self._error
        value: T = self._value
        return value

    def set_result(self, result: T) -> None:
        """Complete the future with a value, and run its callbacks.

        Args:
            result: The value.

        Raises:
            RuntimeError: The future is done already.
        """
        self._complete(result, None)

    def set_exception(self, result: BaseException) -> None:
        """Complete the future with an exception, and run its callbacks.

        Args:
            result: The exception that `wait` and `value` will raise.

        Raises:
            RuntimeError: The future is done already.
        """
        if not isinstance(result, BaseException):
            raise TypeError(f"set_exception takes an exception, not {type(result).__name__}")
        self._complete(None, result)

    def add_done_callback(self, callback: Callable[[Future[T]], object]) -> None:
        """Call a function once the future is done.

        Args:
            callback: It is given this future. An exception that it raises is logged.

        Raises:
            TypeError: The callback is not callable.
        """
        _check_callable(callback)
        self._attach(callback, None)

    def then(self, callback: Callable[[Future[T]], U]) -> Future[U]:
        """Call a function once the future is done, and get a future for its outcome.

        Args:
            callback: It is given this future, and usually calls its `value`.

        Returns:
            A future for what the callback returns or raises.

        Raises:
            TypeError: The callback is not callable.
        """
        _check_callable(callback)
        chained: Future[U] = self._new_chained()
        self._attach(callback, chained)
        return chained

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio

        loop, woken = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(woken.set)

        self.add_done_callback(wake)
        yield from woken.wait().__await__()
        return self.value()

    def _new_chained(self) -> Future[Any]:
        return Future()

    def _await(self, seconds: float | None) -> bool:
        """Whether the future was done in time."""
        limit = -1 if seconds is None else min(seconds, threading.TIMEOUT_MAX)
        if self.done():
            return True
        try:
            self._pending.acquire(timeout=limit)
        finally:  # even after Ctrl-C, the next waiter must get through
            with self._guard:
                if self._callbacks is None and self._pending.locked():
                    self._pending.release()
        return self.done()

    def _run(self, function: Callable[[], T]) -> None:
        """Complete with what `function` returns or raises."""
        try:
            value = function()
        except BaseException as error:
            self._complete(None, error)
        else:
            self._complete(value, None)

    def _complete(self, value: T | None, error: BaseException | None) -> None:
        if steps := self._settle(value, error):
            self._run_callbacks(steps)

    def _settle(self, value: Any, error: BaseException | None) -> list[_Step]:
        with self._guard:
            steps = self._callbacks
            if steps is None:
                raise RuntimeError("the future is done already")
            self._value, self._error, self._callbacks = value, error, None
            self._pending.release()
        return steps

    def _attach(self, callback: Callable[[Future[T]], object], chained: Future[Any] | None) -> None:
        with self._guard:
            if self._callbacks is not None:
                self._callbacks.append((callback, chained))
                return
        self._run_callbacks([(callback, chained)])

    def _run_callbacks(self, steps: list[_Step]) -> None:
        """Run callbacks, and those of the futures that they complete.

        This is a loop, so that a chain of futures may be longer than the recursion limit.

        Ctrl-C or `sys.exit` in a callback still ends the main thread, but never one of ours.
        """
        stack: list[tuple[Future[Any], _Step]] = [(self, step) for step in reversed(steps)]
        interruption = None
        while stack:
            done, (callback, chained) = stack.pop()
            value, error = None, None
            try:
                value = callback(done)
            except BaseException as raised:
                error = raised
                on_main = threading.current_thread() is threading.main_thread()
                if on_main and isinstance(raised, KeyboardInterrupt | SystemExit):
                    interruption = raised
                elif chained is None:
                    _log.exception("a future's callback raised")
            if chained is not None:
                with contextlib.suppress(RuntimeError):  # somebody has completed it by hand
                    stack += [(chained, step) for step in reversed(chained._settle(value, error))]
        if interruption:
            raise interruption


def _check_callable(callback: object) -> None:
    if not callable(callback):
        raise TypeError(f"a future's callback must be callable, not {type(callback).__name__}")


def wait_all(futures: Iterable[Future[T]]) -> list[T]:
    """Wait for several futures.

    Args:
        futures: The futures.

    Returns:
        Their values, in the same order.

    Raises:
        Exception: That of the first future that failed, once all are done.

    Example:
        >>> rpc.wait_all([rpc.rpc_async("worker1", abs, (-n,)) for n in range(3)])
        [0, 1, 2]
    """
    futures = list(futures)
    for future in futures:
        future._await(None)
    return [future.value() for future in futures]
