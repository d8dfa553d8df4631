"""A result that another thread will supply."""

from __future__ import annotations

import contextlib
import logging
import math
import threading
from collections.abc import Callable, Generator, Iterable
from typing import Any, Generic, TypeVar

from zmqdist.base.units import Timeout, to_duration

SIGNAL_SECONDS = 0.25
"""The longest wait. A signal that comes just before it, or to another thread, does not end it."""
T = TypeVar("T")
U = TypeVar("U")
_log = logging.getLogger(__name__)
_Step = tuple[Callable[[Any], object], "Future[Any] | None"]
"""A callback, and the future that gets its result, if any."""


_MOST_NESTED = 16


class _Running(threading.local):
    """The callbacks that a thread is in. Beyond a certain depth, further ones are postponed until
    the innermost returns or waits, so a callback may attach itself again any number of times."""

    depth = 0

    @property
    def postponed(self) -> list[tuple[Future[Any], _Step]]:
        """It is made on first use, since a finalizer could interrupt an `__init__`."""
        steps: list[tuple[Future[Any], _Step]] = vars(self).setdefault("steps", [])
        return steps


_running = _Running()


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

    def result(self, timeout: Timeout | None = None) -> T:
        """Wait for the value, as a future of `concurrent.futures` does.

        Args:
            timeout: Seconds or a `timedelta`; no limit if None.

        Raises:
            TimeoutError: The future was not done in time. It can be waited for again.
            Exception: The future's own.
        """
        self.exception(timeout)
        return self.value()

    def exception(self, timeout: Timeout | None = None) -> BaseException | None:
        """Wait until the future is done, and return its exception, or None if it has a value.

        Args:
            timeout: Seconds or a `timedelta`; no limit if None.

        Raises:
            TimeoutError: The future was not done in time. It can be waited for again.
        """
        seconds = None if timeout is None else to_duration(timeout)
        if not self._await(seconds):
            raise TimeoutError(f"the future was not done within {seconds:g} s")
        return self._error

    def value(self) -> T:
        """Return the value of a future that is done, or raise its exception.

        Raises:
            RuntimeError: The future is not done yet.
        """
        if not self.done():
            run_postponed_callbacks()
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
        if self.done():
            return True
        run_postponed_callbacks()
        left = math.inf if seconds is None else seconds
        is_main = threading.get_ident() == threading.main_thread().ident
        most = SIGNAL_SECONDS if is_main else threading.TIMEOUT_MAX
        try:
            while not self._pending.acquire(timeout=min(left, most)) and left > most:
                left -= most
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
        _running.postponed.extend([(self, step) for step in steps])
        if _running.depth < _MOST_NESTED:
            run_postponed_callbacks()


def run_postponed_callbacks() -> None:
    """Run this thread's callbacks that are due, and those of the futures that they complete.

    This is a loop, so that a chain of futures may be longer than the recursion limit.

    Ctrl-C or `sys.exit` in a callback still ends the main thread, but never one of ours.
    """
    stack: list[tuple[Future[Any], _Step]] = []
    interruption, depth = None, _running.depth
    while _take_postponed(stack):
        done, (callback, chained) = stack.pop()
        value, error = None, None
        try:
            _running.depth = depth + 1
            value = callback(done)
        except BaseException as raised:
            error = raised
            on_main = threading.current_thread() is threading.main_thread()
            if on_main and isinstance(raised, KeyboardInterrupt | SystemExit):
                interruption = raised
            elif chained is None or isinstance(raised, RecursionError):
                _log.exception("a future's callback raised")
        finally:
            _running.depth = depth
        if chained is not None:
            with contextlib.suppress(RuntimeError):  # somebody has completed it by hand
                stack += [(chained, step) for step in reversed(chained._settle(value, error))]
    if interruption:
        raise interruption


def _take_postponed(stack: list[tuple[Future[Any], _Step]]) -> bool:
    """Move them onto the stack one by one, since a finalizer may run the rest at any point."""
    if postponed := _running.postponed:
        with contextlib.suppress(IndexError):
            while postponed:
                stack.append(postponed.pop())
    return bool(stack)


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
