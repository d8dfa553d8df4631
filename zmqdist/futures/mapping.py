"""Turns the items of a `map` into tasks, and yields their results in order."""

from __future__ import annotations

import concurrent.futures
import contextlib
import itertools
import math
import queue
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from typing import Any, cast

from shm.core import are_constants
from zmqdist.base import clock
from zmqdist.base.futures import SIGNAL_SECONDS
from zmqdist.futures.dispatcher import Dispatcher
from zmqdist.futures.messages import EACH_BATCH, EACH_TASK, ONE
from zmqdist.futures.outcomes import Raised
from zmqdist.futures.payloads import Deduplicator, Payload
from zmqdist.futures.work import Pace, Run, Work
from zmqdist.serialization.sent_globals import Context

_PASSIVE = (list, tuple, range, itertools.repeat)
"""Iterating over these runs none of the program's code, which could change an earlier item."""
_LONGEST_RUN = 2**13
_RUN_SECONDS = 0.002  # tasks are queued at least this often, so that workers can begin


class _Results(itertools.chain):  # type: ignore[type-arg]
    """As a generator, but no Python runs for each result."""

    close: Callable[[], None]


def _take_until_failure(outcomes: list[Any]) -> Iterator[Any]:
    """Removes each result as it is taken, so that nothing here keeps it alive.

    A failure is left last in the list. The iterator ends early if the list is emptied.
    """
    count = next((n for n, each in enumerate(outcomes) if type(each) is Raised), len(outcomes))
    outcomes.reverse()
    return map(list.pop, itertools.takewhile(bool, itertools.repeat(outcomes, count)))


class Map(Work):
    pool: object = None
    """Kept from being collected, and so from shutting down, while it is still to get tasks."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        function: Callable[..., Any],
        iterables: Sequence[Iterable[Any]],
        chunksize: int | None,
        progress: bool,
    ) -> None:
        self.pace, self.chunksize, self.has_tuples = Pace(), chunksize, len(iterables) != 1
        self._dispatcher, self._packer = dispatcher, dispatcher.packer
        # `chain` hides the iterator's own `__len__` and `__bool__`.
        self._items: Iterator[Any] | None = itertools.chain(
            zip(*iterables, strict=False) if self.has_tuples else iter(iterables[0])
        )
        self._is_passive = all(type(each) in _PASSIVE for each in iterables)
        self._arrays = Deduplicator(self._packer)
        self._arrays.may_have_changed = not self._is_passive
        self._contexts: dict[object, Context] = {}
        self._taken = self._finished = 0
        self._ready: dict[int, list[Any]] = {}
        self._lock = threading.RLock()
        self._arrival: queue.SimpleQueue[None] = queue.SimpleQueue()
        """Wakes the reader. Unlike a `Condition`, Ctrl-C cannot leave it locked."""
        self._bar = _progress_bar(iterables) if progress else None
        try:
            packer = self._packer
            stateless = packer.pack_if_stateless(function)
            self.function, needs = stateless or packer.pack(function, packer.store_for_many)
            self.pace = dispatcher.pace_of(self.function) if stateless else self.pace
            self.copies = ONE if stateless else EACH_BATCH if (chunksize or 1) > 1 else EACH_TASK
            self._contexts[needs.as_key()] = self._packer.provide(needs)
        except Exception as error:
            self._items, self._taken = None, 1
            self.complete(0, [Raised(error)])

    def take(self, most: float) -> None:
        """Queue so many more tasks, or all that are left."""
        end = self._taken + most
        try:
            while self._items and self._taken < end:
                self._take_run(self._items, int(min(end - self._taken, _LONGEST_RUN)))
        finally:
            self._arrays.may_have_changed = True
        self._close_bar_if_finished()

    def results(self, deadline: float, buffersize: float) -> Iterator[Any]:
        batches = self._batches_of_results(deadline, buffersize)
        results: Any = _Results.from_iterable(batches)
        results.close = batches.close
        return cast(_Results, results)

    def _batches_of_results(
        self, deadline: float, buffersize: float
    ) -> Generator[Iterable[Any], None, None]:
        position, outcomes = 0, []
        try:
            while position < self._taken or self._items:
                if self._items and self._taken - position <= buffersize // 2:
                    self._refill(position + buffersize - self._taken)
                    continue
                outcomes = self._await(position, deadline)
                position += len(outcomes)
                if are_constants(outcomes):
                    yield outcomes
                    continue
                yield _take_until_failure(outcomes)
                if outcomes:
                    raise outcomes.pop().error
        finally:
            outcomes.clear()
            if position < self._taken or self._items:
                self.abandon()

    def complete(self, first: int, outcomes: list[Any]) -> None:
        with self._lock:
            self._finished += len(outcomes)
            if self._bar is not None:
                self._bar.update(len(outcomes))
                self._close_bar_if_finished()
            if not self.is_abandoned:
                self._ready[first] = outcomes
                if self._arrival.empty():
                    self._arrival.put(None)

    def _refill(self, count: float) -> None:
        """If the items or the pool raise, the results that come before that are yielded first."""
        try:
            with self._dispatcher.waits:
                self.take(count)
        except Exception as error:
            self._items, self._taken = None, self._taken + 1
            self.complete(self._taken - 1, [Raised(error)])

    def _await(self, position: int, deadline: float) -> list[Any]:
        while position not in self._ready:
            with self._dispatcher.waits, contextlib.suppress(queue.Empty):
                if (seconds := deadline - clock.monotonic()) <= 0:
                    raise concurrent.futures.TimeoutError(f"the map has no result {position} yet")
                self._arrival.get(timeout=min(seconds, SIGNAL_SECONDS))
        return self._ready.pop(position)

    def abandon(self) -> None:
        self.is_abandoned, self._items = True, None
        self._ready.clear()
        if self._bar is not None:
            self._bar.close()

    def _close_bar_if_finished(self) -> None:
        if self._bar is not None and not self._items and self._finished >= self._taken:
            self._bar.close()

    def _take_run(self, items: Iterator[Any], most: int) -> None:
        source: Iterable[Any] = itertools.islice(items, most)
        if self._is_passive:
            source = list(source)
            values = list(itertools.chain.from_iterable(source)) if self.has_tuples else source
            if are_constants(values):
                self._items = items if len(source) == most else None
                self._queue(source, has_payloads=False)
                return
        end = self._taken + most
        self._pack_and_queue(source)
        if self._taken < end:
            self._items = None

    def _pack_and_queue(self, items: Iterable[Any]) -> None:
        tasks: list[Any] = []
        has_payloads, due = False, clock.monotonic() + _RUN_SECONDS
        least = 1 if self._taken else 2  # two tasks show whether they share an array
        try:
            for task in items:
                if not are_constants(task if self.has_tuples else (task,)):
                    task, has_payloads = self._pack(task), True
                if type(task) is Raised:
                    self._queue(tasks, has_payloads)
                    self._taken += 1
                    self.complete(self._taken - 1, [task])
                    continue
                tasks.append(task)
                if clock.monotonic() > due and (len(tasks) >= least or not has_payloads):
                    self._queue(tasks, has_payloads)
                    has_payloads, due, least = False, clock.monotonic() + _RUN_SECONDS, 1
        except Exception:
            self._queue(tasks, has_payloads)
            raise
        self._queue(tasks, has_payloads)

    def _pack(self, arguments: object) -> Payload | Raised:
        try:
            payload, needs = self._packer.pack(arguments, self._arrays.store)
            if (key := needs.as_key()) not in self._contexts:
                self._contexts[key] = self._packer.provide(needs)
        except Exception as error:
            return Raised(error)
        return payload

    def _queue(self, tasks: list[Any], has_payloads: bool) -> None:
        """Empties the list."""
        run = Run(self, self._taken, tasks.copy(), list(self._contexts.values()), has_payloads)
        count = len(tasks)
        tasks.clear()
        if count:
            self._dispatcher.put(run)
            self._taken += count


def _progress_bar(iterables: Sequence[Iterable[Any]]) -> Any:
    try:
        from tqdm.auto import tqdm
    except ImportError:
        raise ImportError("progress=True needs tqdm: pip install 'zmqdist[progress]'") from None
    finite = [each for each in iterables if type(each) is not itertools.repeat]
    lengths = [len(each) if isinstance(each, Sized) else math.inf for each in finite]
    total = min(lengths) if lengths and math.inf not in lengths else None
    return tqdm(total=total, file=sys.stderr)
