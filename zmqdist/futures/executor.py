"""`ProcessPoolExecutor`: the public side of a pool."""

from __future__ import annotations

import concurrent.futures
import contextlib
import math
import operator
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any, NoReturn, ParamSpec, TypeVar

from zmqdist.base import clock
from zmqdist.base.units import Timeout, to_seconds
from zmqdist.futures import worker
from zmqdist.futures.dispatcher import Dispatcher
from zmqdist.futures.mapping import Map
from zmqdist.futures.scheduling import Settings
from zmqdist.futures.work import Future, Pace, Submitted, was_interrupted
from zmqdist.host import topology
from zmqdist.host.descriptors import make_room_for
from zmqdist.host.threads import refuse_if_patched
from zmqdist.launcher.environment import cores_to_share, environment_for
from zmqdist.launcher.settings import SentSettings
from zmqdist.private.cpython import before_joining_threads

P = ParamSpec("P")
T = TypeVar("T")

_DESCRIPTORS_FOR_A_WORKER = 8  # its outputs, its channel, its connection and its loans
_dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()


class ProcessPoolExecutor(concurrent.futures.Executor):
    """Runs functions in other processes, as the class of this name in `concurrent.futures` does.

    Arrays travel through shared memory. Functions may be lambdas or come from a notebook, and a
    script needs no `__main__` guard. A worker that crashes fails only its own task.

    Args:
        max_workers: The most processes to start; one for each usable core if None.
        mp_context: Accepted, and ignored. Every worker is a new interpreter.
        initializer: A function that each worker calls first. If it raises, the pool is broken.
        initargs: The arguments for `initializer`.
        max_tasks_per_child: Replace a worker once it has run so many tasks.
        task_timeout: Seconds or a `timedelta`. A task that runs for longer fails with
            `TimeoutError`, and its worker is replaced.

    Example:
        >>> from zmqdist.futures import ProcessPoolExecutor
        >>> with ProcessPoolExecutor(2) as pool:
        ...     list(pool.map(lambda x: x * x, range(4)))
        [0, 1, 4, 9]
    """

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: object = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        max_tasks_per_child: int | None = None,
        task_timeout: Timeout | None = None,
    ) -> None:
        refuse_if_patched("a process pool", "thread", "select", "subprocess", "os", "signal")
        self._max_workers = _positive(max_workers, "max_workers") or cores_to_share()
        """dask reads this, as it does in the standard library's pools."""
        if initializer is not None and not callable(initializer):
            raise TypeError(f"initializer must be a callable, not {type(initializer).__name__}")
        make_room_for(_DESCRIPTORS_FOR_A_WORKER * self._max_workers, f"{self._max_workers} workers")
        settings = Settings(
            self._max_workers,
            _positive(max_tasks_per_child, "max_tasks_per_child") or math.inf,
            math.inf if task_timeout is None else to_seconds(task_timeout, "task_timeout"),
            environment_for(self._max_workers),
            topology.place(topology.current(), self._max_workers, topology.pin_mode()),
        )
        arguments = SentSettings().changes(), initializer, tuple(initargs)
        self._dispatcher = Dispatcher(self._adjust(settings), (worker.set_up, arguments, {}))
        self._pace = Pace()
        _dispatchers.add(self._dispatcher)
        weakref.finalize(self, self._dispatcher.shut_down).atexit = False

    def submit(
        self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> concurrent.futures.Future[T]:
        """Have a worker call a function.

        Args:
            fn: The function.
            *args: Its positional arguments. The task gets a copy of them as they are now.
            **kwargs: Its keyword arguments.

        Returns:
            A future for the result. Its exception is the task's own, or what pickling the task
            raised, or `BrokenProcessPool` if the worker died, or `TimeoutError`.

        Raises:
            RuntimeError: The pool has been shut down, or is broken.
        """
        dispatcher = self._dispatcher
        future: Future[T] = Future(dispatcher.waits)
        with dispatcher.waits:
            dispatcher.refuse_if_closed()
            work = Submitted(future, self._pace, dispatcher.waits)
            try:
                run = work.pack(dispatcher.packer, fn, args, kwargs)
            except Exception as error:
                future.set_exception(error)
            else:
                dispatcher.waits.futures.add(future)
                dispatcher.put(run)
        return future

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: Timeout | None = None,
        chunksize: int | None = None,
        buffersize: int | None = None,
        progress: bool = False,
    ) -> Iterator[T]:
        """Have the workers call a function on each item, as the built-in `map` would.

        Args:
            fn: The function.
            *iterables: One for each of its arguments. The shortest ends the map.
            timeout: Seconds or a `timedelta`, from now, within which each result must be ready.
            chunksize: How many tasks go to a worker at once; chosen by their speed if None.
            buffersize: The most tasks to queue ahead of the results that have been taken. If None,
                all the items are copied now.
            progress: Show a progress bar. It needs tqdm.

        Returns:
            An iterator over the results, in order. It raises where a task has failed, or
            `TimeoutError`, and then cancels the later tasks.

        Raises:
            RuntimeError: The pool has been shut down, or is broken.
        """
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        deadline = math.inf if seconds is None else clock.monotonic() + seconds
        chunksize = _positive(chunksize, "chunksize")
        ahead = _positive(buffersize, "buffersize") or math.inf
        with self._dispatcher.waits:
            self._dispatcher.refuse_if_closed()
            work = Map(self._dispatcher, fn, iterables, chunksize, progress)
            try:
                work.take(ahead)
            except BaseException:
                work.abandon()
                raise
        work.pool = self if buffersize else None
        return work.results(deadline, ahead)

    def shared_empty(self, shape: int | Iterable[int], dtype: Any = "float64") -> Any:
        """Make a writable array in shared memory, for tasks to fill in place.

        The array and its views reach the workers by reference, as arguments or as globals. It
        starts filled with zeros, and lasts as long as any view of it.

        Args:
            shape: The array's shape.
            dtype: A numpy or torch dtype, or its name.

        Returns:
            A numpy array.

        Raises:
            DistBackendError: The array does not fit in shared memory.
        """
        from zmqdist.api.shared_arrays import empty_by_reference

        return empty_by_reference(shape, dtype)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more tasks, and end the workers once they have finished.

        While a `KeyboardInterrupt` is being handled, this cancels every task.

        Args:
            wait: Return only then.
            cancel_futures: Cancel the tasks that have not been given to a worker.
        """
        if isinstance(sys.exc_info()[1], KeyboardInterrupt):
            self.kill_workers()
        else:
            self._dispatcher.shut_down(cancel_futures)
        if wait:
            self._dispatcher.join()

    def kill_workers(self) -> None:
        """Cancel every task, even those that are running, and shut down without waiting."""
        self._dispatcher.shut_down()
        self._dispatcher.interrupt()

    terminate_workers = kill_workers

    def __reduce__(self) -> NoReturn:
        raise TypeError("a pool belongs to the process that made it, and cannot be pickled")

    def _adjust(self, settings: Settings) -> Settings:
        """For a subclass."""
        return settings


def _positive(number: int | None, name: str) -> int | None:
    if number is None:
        return None
    try:
        number = operator.index(number)
    except TypeError:
        raise TypeError(f"{name} must be an integer or None, not {number!r}") from None
    if number < 1:
        raise ValueError(f"{name} must be greater than 0, not {number}")
    return number


def _finish_pools() -> None:
    """Pending tasks finish before the program's exit handlers run, unless Ctrl-C has ended it."""
    for dispatcher in (dispatchers := list(_dispatchers)):
        dispatcher.shut_down()
        if was_interrupted():
            dispatcher.interrupt()
    for dispatcher in dispatchers:
        dispatcher.join()


with contextlib.suppress(RuntimeError):  # the program is exiting already
    before_joining_threads(_finish_pools)
