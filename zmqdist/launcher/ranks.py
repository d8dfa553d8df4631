"""`Ranks`: processes that stay, and run one function after another."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn, TypeVar

from zmqdist.errors import DistError, ProcessFailedError
from zmqdist.host.lifetime import Closer, Stage
from zmqdist.launcher import task as tasks
from zmqdist.launcher.globals import SentGlobals
from zmqdist.launcher.inheritance import Pickled
from zmqdist.launcher.job import NOTICE_SECONDS, SHUTDOWN_SECONDS, Job
from zmqdist.launcher.rank import Rank
from zmqdist.launcher.task import Mode, Task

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
        self._sent_globals = SentGlobals(remember=True)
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
            *args: Its positional arguments. Each rank gets a copy.
            **kwargs: Its keyword arguments.

        Returns:
            What `fn` returned on each rank, in rank order.

        Raises:
            ProcessFailedError: A rank raised, and that exception is the `__cause__`. Or a rank
                died, which closes the others.
            TypeError: The function or its arguments cannot be pickled.
            DistError: The ranks have been closed.
        """
        if os.getpid() != self._pid:
            raise DistError("ranks belong to the process that started them, not to a forked child")
        with self._lock:
            if self._closed_because:
                raise DistError(f"{self._closed_because}; call start() for new ranks")
            for rank in self._job.ranks:
                rank.has_started_task = False
            try:
                pickled = tasks.pack(Task(fn, args, kwargs), self._sent_globals)
                results = self._run_and_recover(pickled)
            finally:
                self._sent_globals.finish_task(all(r.has_started_task for r in self._job.ranks))
        return [tasks.result_of(result) for result in results]

    def close(self) -> None:
        """End the ranks, and wait until they have gone. Doing so twice is harmless."""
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

    def _run_and_recover(self, pickled: Pickled) -> list[bytes]:
        ranks = self._job.ranks
        with self._counting_interrupts(), self._closing_on_error():
            self._submit(pickled, Mode.STAY)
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
        self._submit(tasks.pack(Task(function)), Mode.INTERNAL)
        self._wait(math.inf, lambda: any(rank.raised for rank in self._job.ranks))
        if failures := sorted(rank.raised for rank in self._job.ranks if rank.raised):
            raise failures[0].error()

    def _submit(self, pickled: Pickled, mode: Mode) -> None:
        for rank in self._job.ranks:
            rank.result = rank.raised = None
        tasks.send(self._channels(), pickled, mode)

    def _wait(self, seconds: float, until: Callable[[], object] = lambda: False) -> None:
        """Until every rank has finished its task. Raises if one has died, or at a second Ctrl-C."""
        job = self._job

        def has_lost_a_rank() -> bool:
            return any(rank.failure or rank.ended for rank in job.ranks)

        job.watch(
            time.monotonic() + seconds,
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

    @contextlib.contextmanager
    def _counting_interrupts(self) -> Iterator[None]:
        """Count Ctrl-C instead of raising it, which could lose a report that is half read."""
        self._interrupts = 0

        def count(*_: object) -> None:
            self._interrupts += 1

        with contextlib.ExitStack() as stack:
            on_main_thread = threading.current_thread() is threading.main_thread()
            if on_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, count))
            yield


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
