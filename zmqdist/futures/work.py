"""The tasks of one `submit` or `map`, and where their outcomes go."""

from __future__ import annotations

import concurrent.futures
import contextlib
import math
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from shm.core import are_constants
from zmqdist.futures.messages import EACH_TASK, ONE
from zmqdist.futures.outcomes import Raised
from zmqdist.futures.payloads import Packer, Payload
from zmqdist.private.cpython import release_lock_of
from zmqdist.serialization.sent_globals import Context

T = TypeVar("T")


@dataclass
class Pace:
    """What the latest batch of some tasks has shown."""

    seconds: float = math.inf
    """For each task."""
    most: int = 1
    """The most tasks that the next batch may have."""


class Work:
    """The dispatcher calls `begin` under its lock, and the other methods on its own thread."""

    function: Payload | None = None
    copies, has_tuples = EACH_TASK, True
    """For these three, see `messages.Order`."""
    chunksize: int | None = 1
    is_abandoned = False
    """Its tasks that have not started are dropped."""
    is_running = False
    """Its future says so, and can no longer be cancelled."""
    pace = Pace()

    def begin(self) -> bool:
        """Some of its tasks are about to be sent. False if they have been cancelled."""
        return not self.is_abandoned

    def complete(self, first: int, outcomes: list[Any]) -> None:
        raise NotImplementedError

    def cancel(self, first: int) -> None:
        """The tasks from that one on will not run, or not finish."""
        self.complete(first, [Raised(concurrent.futures.CancelledError())])


def current_folder() -> str | None:
    try:
        return os.getcwd()
    except OSError:  # it has been removed
        return None


@dataclass(eq=False)
class Run:
    """Consecutive tasks of one `Work`. Each is a `Payload`, or else constant arguments.

    Those cannot change, so they are pickled only with their whole batch.
    """

    work: Work
    first: int
    tasks: list[Any]
    contexts: list[Context]
    has_payloads: bool = True
    folder: str | None = field(default_factory=current_folder)

    def part(self, start: int, end: int | None = None) -> Run:
        tasks, first = self.tasks[start:end], self.first + start
        return Run(self.work, first, tasks, self.contexts, self.has_payloads, self.folder)


class Waits:
    """Surrounds a wait for a pool's work: Ctrl-C ends that work, and a forked child is refused."""

    def __init__(self, interrupt: Callable[[], None]) -> None:
        self._interrupt, self._pid = interrupt, os.getpid()
        self.futures: set[Future[Any]] = set()
        """Those that the pool's thread has not finished with."""

    def is_in_child(self) -> bool:
        return os.getpid() != self._pid

    def __enter__(self) -> None:
        if self.is_in_child():
            raise RuntimeError("a pool belongs to the process that made it, not to a forked child")

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is KeyboardInterrupt:
            self._interrupt()

    def release_futures(self) -> None:
        """Unlock those that Ctrl-C has left locked by this thread, which would block the pool's."""
        for future in self.futures.copy():
            release_lock_of(future)


def was_interrupted() -> bool:
    """Whether this thread is handling Ctrl-C, or that has ended the program or the last cell."""
    return isinstance(sys.exc_info()[1] or getattr(sys, "last_value", None), KeyboardInterrupt)


class Future(concurrent.futures.Future[T]):
    def __init__(self, waits: Waits) -> None:
        super().__init__()
        self._waits = waits

    def result(self, timeout: float | None = None) -> T:
        try:
            self.exception(timeout)
            return super().result()
        finally:
            del self  # which the exception's traceback would keep in a cycle

    def exception(self, timeout: float | None = None) -> BaseException | None:
        waits = self._waits
        with contextlib.nullcontext() if waits.is_in_child() and self.done() else waits:
            try:
                return super().exception(timeout)
            except RuntimeError as error:
                # After Ctrl-C at the start of `Condition.wait`, the lock is released twice.
                if isinstance(error.__context__, KeyboardInterrupt):
                    raise error.__context__ from None
                raise


class Submitted(Work):
    def __init__(self, future: Future[Any], pace: Pace, waits: Waits) -> None:
        self.pace, self._future, self._unfinished = pace, future, waits.futures

    def pack(self, packer: Packer, function: object, args: Any, kwargs: dict[str, Any]) -> Run:
        """The usual small task, a plain function of numbers and strings, needs no pickling."""
        is_small = not kwargs and are_constants(args)
        if is_small and (stateless := packer.pack_if_stateless(function)):
            (self.function, needs), self.copies = stateless, ONE
            return Run(self, 0, [args], [packer.provide(needs)], has_payloads=False)
        payload, needs = packer.pack((function, args, kwargs), packer.store_for_one)
        return Run(self, 0, [payload], [packer.provide(needs)])

    def begin(self) -> bool:
        if not (self.is_running or self.is_abandoned):
            try:
                self.is_running = self._future.set_running_or_notify_cancel()
            except RuntimeError:  # Ctrl-C has come between that call and this note of it
                self.is_running = self._future.running()
            if not self.is_running:
                self.is_abandoned = True
                self._unfinished.discard(self._future)
        return self.is_running

    def complete(self, first: int, outcomes: list[Any]) -> None:
        try:
            if not self.begin():
                return
            if type(outcome := outcomes[0]) is Raised:
                self._future.set_exception(outcome.error)
            else:
                self._future.set_result(outcome)
        except concurrent.futures.InvalidStateError:  # it is done already
            pass
        finally:
            self._unfinished.discard(self._future)

    def cancel(self, first: int) -> None:
        self._future.cancel()
        super().cancel(first)
