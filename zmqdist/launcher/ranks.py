"""`Ranks`: processes that stay, and run one function after another."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn, TypeVar

from zmqdist.base import clock
from zmqdist.errors import DistError, ProcessFailedError
from zmqdist.host import interrupts
from zmqdist.host.lifetime import Closer, Stage
from zmqdist.launcher import task as tasks
from zmqdist.launcher.job import NOTICE_SECONDS, SHUTDOWN_SECONDS, Job
from zmqdist.launcher.rank import Rank
from zmqdist.launcher.task import Mode, Parcel, Task
from zmqdist.serialization import frame, kept_globals, lasting
from zmqdist.serialization.kept_globals import Key

T = TypeVar("T")


class Ranks:
    """Processes that form a group and stay, to run one function after another. Call `start`.

    They end when `close` is called, when a `with` block is left, when this object is collected, or
    when the calling process ends in any way.

    Args:
        nprocs: The number of ranks.
        variables: Additions to their environment.
    """

    def __init__(self, nprocs: int, variables: Mapping[str, str]) -> None:
        self._job = job = Job(["tasks"], nprocs, variables=variables).__enter__()
        self._closer = Closer(self, Stage.GROUPS, lambda: _shut_down(job), job.disown)
        self._pid, self._lock = os.getpid(), threading.RLock()
        self._packer = tasks.Packer(is_lasting=True)
        self._closed_because: str | None = None
        self._interrupts = 0
        with self._closing_on_error():
            tasks.send_settings(self._channels())
            self._run_internal(_form_default_group)

    def run(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> list[T]:
        """Run a function on every rank, and wait for its results.

        What the function leaves in its global variables, or in any module, is still there for the
        next call. After an exception or Ctrl-C, the ranks and their groups go on working.

        Args:
            fn: The function, which may be a closure or come from a notebook.
            *args: Its positional arguments. Each rank gets a copy, which it keeps if the argument
                is a global.
            **kwargs: Its keyword arguments.

        Returns:
            What `fn` returned on each rank, in rank order.

        Raises:
            ProcessFailedError: A rank raised, and that exception is the `__cause__`. Or a rank
                died, which closes the others.
            TypeError: The function or its arguments cannot be pickled.
            ValueError: It cannot be known whether you have changed a global; use `push`.
            DistError: The ranks have been closed.
        """
        return self._run(Task(fn, args, kwargs))

    def push(self, /, **values: Any) -> None:
        """Set global variables on every rank, for the functions of the calling code to use.

        The ranks keep them until you push others, or change your own globals of those names.
        Pushing a global under its own name resets it, along with the globals that share its parts.
        Pushing a class resets its attributes.

        Args:
            **values: The globals' names and values. Each rank gets a copy.

        Raises:
            TypeError: A value cannot be pickled.
            DistError: The ranks have been closed.

        Example:
            >>> def count():
            ...     global total
            ...     total += dist.get_rank()
            >>> with dist.start(2) as ranks:
            ...     ranks.push(total=10)
            ...     _ = ranks.run(count)
            ...     ranks.pull("total")
            [10, 11]
        """
        namespace, key = sys._getframe(1).f_globals, self._packer.sent.key
        self._run(Task(tuple), {key(namespace, name): value for name, value in values.items()})

    def pull(self, name: str) -> list[Any]:
        """Fetch a global variable from every rank.

        Args:
            name: The global's name.

        Returns:
            A copy of each rank's value, in rank order.

        Raises:
            ProcessFailedError: A rank has no such global, or cannot pickle it.
            DistError: The ranks have been closed.
        """
        if not isinstance(name, str):
            raise TypeError(f"pull takes a global's name, not {type(name).__name__}")
        key = self._packer.sent.key(sys._getframe(1).f_globals, name.strip())
        return self._run(Task(kept_globals.value_of, (lasting.Use(key),)))

    def shared_empty(self, shape: int | Iterable[int], dtype: Any = "float64") -> Any:
        """Make a writable array in shared memory, for the ranks to fill in place.

        The array and its views reach the ranks by reference, as arguments or as globals. It starts
        filled with zeros, and lasts as long as any view of it.

        Args:
            shape: The array's shape.
            dtype: A numpy or torch dtype, or its name.

        Returns:
            A numpy array.

        Raises:
            DistBackendError: The array does not fit in shared memory.

        Example:
            >>> with dist.start(2) as ranks:
            ...     out = ranks.shared_empty(2, int)
            ...     _ = ranks.run(lambda: out.put(dist.get_rank(), 7))
            >>> out
            array([7, 7])
        """
        from zmqdist.api.shared_arrays import empty_by_reference

        return empty_by_reference(shape, dtype)

    def close(self) -> None:
        """End the ranks, and wait until they have gone. Doing so twice is harmless."""
        if os.getpid() != self._pid:  # they are the parent's, and its threads may hold the lock
            return
        with self._lock:
            self._closed_because = self._closed_because or "the ranks have been closed"
            self._closer()

    def __enter__(self) -> Ranks:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        return len(self._job.ranks)

    def __repr__(self) -> str:
        return f"<{len(self)} ranks{', closed' if self._closed_because else ''}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("Ranks belong to the process that started them, and cannot be pickled")

    def _run(self, task: Task, pushed: Mapping[Key, Any] = {}) -> list[Any]:
        if os.getpid() != self._pid:
            raise DistError("ranks belong to the process that started them, not to a forked child")
        ranks = self._job.ranks
        with self._lock:
            if self._closed_because:
                raise DistError(f"{self._closed_because}; call start() for new ranks")
            for rank in ranks:
                rank.has_started_task = False
            parcel = None
            try:
                parcel = self._packer.pack(task, pushed)
                results = self._run_and_recover(parcel)
            finally:
                self._packer.confirm(parcel if all(r.has_started_task for r in ranks) else None)
                self._packer.sent.note_reports([rank.kept for rank in ranks])
        return [frame.load(result) for result in results]

    def _run_and_recover(self, parcel: Parcel) -> list[bytes]:
        ranks = self._job.ranks
        with self._counting_interrupts(), self._closing_on_error():
            self._submit(parcel, Mode.STAY)
            self._wait(math.inf, lambda: self._interrupts or any(rank.raised for rank in ranks))
            if self._unfinished():  # those that need the failed rank will raise by themselves
                self._wait(NOTICE_SECONDS, lambda: self._interrupts)
            failures = sorted(rank.raised for rank in ranks if rank.raised)
            if unfinished := self._unfinished():
                self._interrupt_unfinished()
            self._job.flush_output()
            if unfinished or failures:
                self._run_internal(_restore_groups)
        if self._interrupts:
            raise KeyboardInterrupt
        if failures:
            raise failures[0].error()
        return [rank.result for rank in ranks if rank.result]

    def _interrupt_unfinished(self) -> None:
        """A rank that is inside a long call into C stops only when that returns."""
        if self._interrupts:
            self._job.report_places()
        # A rank would ignore a signal that came before its task had started.
        self._wait(math.inf, lambda: all(rank.has_started_task for rank in self._unfinished()))
        for rank in self._unfinished():
            rank.send_signal(signal.SIGINT, ending=False)
        self._wait(math.inf)

    def _run_internal(self, function: Callable[[], None]) -> None:
        self._submit(tasks.pack_internal(function), Mode.INTERNAL)
        self._wait(math.inf, lambda: any(rank.raised for rank in self._job.ranks))
        if failures := sorted(rank.raised for rank in self._job.ranks if rank.raised):
            raise failures[0].error()

    def _submit(self, parcel: Parcel, mode: Mode) -> None:
        for rank in self._job.ranks:
            rank.result = rank.raised = None
        tasks.send(self._channels(), parcel, mode)

    def _wait(self, seconds: float, until: Callable[[], object] = lambda: False) -> None:
        """Until every rank has finished its task. Raises if one has died, or at a second Ctrl-C."""
        job = self._job

        def has_lost_a_rank() -> bool:
            return any(rank.failure or rank.ended for rank in job.ranks)

        job.watch(
            clock.monotonic() + seconds,
            lambda: not self._unfinished() or until() or self._interrupts > 1 or has_lost_a_rank(),
        )
        if self._interrupts > 1:
            raise KeyboardInterrupt
        if failures := job.failures():
            raise failures[0].error()
        for rank in job.ranks:
            if rank.ended:
                raise ProcessFailedError(f"rank {rank.number} exited with code 0", rank.number, 0)

    def _unfinished(self) -> list[Rank]:
        return [rank for rank in self._job.ranks if rank.result is None and not rank.raised]

    def _channels(self) -> list[socket.socket]:
        return [rank.channel for rank in self._job.ranks]

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        """An exception in the block leaves the ranks in an unknown state, so they are killed."""
        try:
            yield
        except BaseException as error:
            cause = str(error).partition("\n")[0].rstrip(":") or type(error).__name__
            self._closed_because = f"the ranks were closed after an error ({cause})"
            self._job.end(signal.SIGKILL)
            self._closer()
            raise

    def _counting_interrupts(self) -> contextlib.AbstractContextManager[None]:
        """Count Ctrl-C instead of raising it, which could lose a report that is half read."""
        self._interrupts = 0

        def count(*_: object) -> None:
            self._interrupts += 1

        return interrupts.handled_by(count)


def _shut_down(job: Job) -> None:
    """A rank that finds its channel closed exits as a program does, with its exit handlers."""
    with contextlib.closing(job):
        for rank in job.ranks:
            with contextlib.suppress(OSError):
                rank.channel.shutdown(socket.SHUT_WR)
        job.wait(SHUTDOWN_SECONDS)


def _form_default_group() -> None:
    from zmqdist.api.groups import init_process_group

    init_process_group()


def _restore_groups() -> None:
    from zmqdist.launcher.recovery import restore_groups

    restore_groups()
