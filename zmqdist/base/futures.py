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
    """As `torch.futures.Future`, and awaitable from asyncio.

    Callbacks run on the thread that completes the future, or at once if it is done already::

        doubled = future.then(lambda done: 2 * done.value())
        doubled.wait()
    """

    def __init__(self) -> None:
        self._pending = threading.Lock()  # held until done; far cheaper than an Event
        self._pending.acquire()
        self._guard = threading.RLock()  # a signal handler may use the future at any point
        self._callbacks: list[_Step] | None = []
        self._value: Any = None
        self._error: BaseException | None = None

    def done(self) -> bool:
        return self._callbacks is None

    def wait(self) -> T:
        """Block until done; return the value or raise the exception."""
        self._await(None)
        return self.value()

    def value(self) -> T:
        """The same for a future that is done already."""
        if not self.done():
            raise RuntimeError("the future is not done yet; call wait()")
        if self._error is not None:
            raise self._error
        value: T = self._value
        return value

    def set_result(self, result: T) -> None:
        self._complete(result, None)

    def set_exception(self, result: BaseException) -> None:
        if not isinstance(result, BaseException):
            raise TypeError(f"set_exception takes an exception, not {type(result).__name__}")
        self._complete(None, result)

    def add_done_callback(self, callback: Callable[[Future[T]], object]) -> None:
        """What the callback raises is logged."""
        self._follow(callback, None)

    def then(self, callback: Callable[[Future[T]], U]) -> Future[U]:
        """A future for what `callback(self)` returns or raises."""
        chained: Future[U] = self._blank()
        self._follow(callback, chained)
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

    def _blank(self) -> Future[Any]:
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
            self._take(steps)

    def _settle(self, value: Any, error: BaseException | None) -> list[_Step]:
        with self._guard:
            steps = self._callbacks
            if steps is None:
                raise RuntimeError("the future is done already")
            self._value, self._error, self._callbacks = value, error, None
            self._pending.release()
        return steps

    def _follow(self, callback: Callable[[Future[T]], object], chained: Future[Any] | None) -> None:
        with self._guard:
            if self._callbacks is not None:
                self._callbacks.append((callback, chained))
                return
        self._take([(callback, chained)])

    def _take(self, steps: list[_Step]) -> None:
        """A loop, so that a chain may be longer than the recursion limit.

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


def wait_all(futures: Iterable[Future[T]]) -> list[T]:
    """The values, in order. If any failed, the first error is raised once all are done."""
    futures = list(futures)
    for future in futures:
        future._await(None)
    return [future.value() for future in futures]
