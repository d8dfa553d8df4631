"""Running a Python function on several ranks."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from zmqdist.base.units import Timeout, to_seconds
from zmqdist.errors import ProcessFailedError
from zmqdist.launcher import task as tasks
from zmqdist.launcher.job import Job
from zmqdist.launcher.ranks import Ranks
from zmqdist.launcher.task import Mode, Task
from zmqdist.serialization import frame

T = TypeVar("T")


def start(nprocs: int, *, group_timeout: Timeout | None = None) -> Ranks:
    """Start processes that form a group and then stay, to run one function after another.

    Args:
        nprocs: The number of ranks.
        group_timeout: Seconds or a `timedelta` that bound a rank's wait for another; 30 minutes
            unless given.

    Returns:
        A `Ranks`, whose `run` calls a function on every rank. Use it in `with`, or call `close`.

    Raises:
        ProcessFailedError: A rank could not start.

    Example:
        >>> def load(offset):
        ...     global mine
        ...     mine = offset + dist.get_rank()
        >>> with dist.start(2) as ranks:
        ...     _ = ranks.run(load, 10)
        ...     ranks.run(lambda: mine)
        [10, 11]
    """
    return Ranks(nprocs, _variables(group_timeout))


def launch(
    fn: Callable[..., T],
    nprocs: int,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    timeout: Timeout | None = None,
    group_timeout: Timeout | None = None,
) -> list[T]:
    """Run a function on several new processes that form a group, and return its results.

    This is the one-call form of `start`: each rank exits as soon as its function has returned.

    Args:
        fn: The function, which may be a closure or come from a notebook. The default group is ready
            when it starts.
        nprocs: The number of ranks.
        args: Positional arguments for `fn`. Each rank gets a copy.
        kwargs: Keyword arguments for `fn`.
        timeout: Seconds or a `timedelta` for the whole job; no limit if None.
        group_timeout: Seconds or a `timedelta` that bound a rank's wait for another; 30 minutes
            unless given.

    Returns:
        What `fn` returned on each rank, in rank order.

    Raises:
        ProcessFailedError: A rank raised or died. The job has been ended, and the error holds that
            rank's traceback.
        DistTimeoutError: The job outlasted `timeout`, and has been ended.
        TypeError: The function or its arguments cannot be pickled.

    Example:
        >>> dist.launch(lambda: dist.get_rank() ** 2, 3)
        [0, 1, 4]
    """
    seconds = math.inf if timeout is None else to_seconds(timeout)
    task = Task(fn, args, kwargs or {})
    with started(task, Mode.LAUNCH, nprocs, variables=_variables(group_timeout)) as job:
        job.finish(seconds)
    results = []
    for rank in job.ranks:
        if rank.result is None:
            problem = f"rank {rank.number} exited with code 0 before its function had returned"
            raise ProcessFailedError(problem, rank.number, 0)
        results.append(frame.load(rank.result))
    return results


def spawn(
    fn: Callable[..., object],
    args: Sequence[Any] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> None:
    """Run a function on several new processes, as `torch.multiprocessing.spawn` does.

    No group is formed, but the environment is set so that `init_process_group()` needs no
    arguments.

    Args:
        fn: The function, which is called as `fn(rank, *args)`. It may be a closure.
        args: Further arguments for `fn`. Each rank gets a copy.
        nprocs: The number of ranks.
        join: Must be true, since this function always waits for the ranks.
        daemon: Ignored, since no rank outlives its caller.
        start_method: "spawn", "fork" or "forkserver". Each starts new interpreters, which get
            copies of what the function uses.

    Raises:
        ProcessFailedError: A rank raised or died. The job has been ended, and the error holds that
            rank's traceback.
    """
    if str(start_method).strip().lower() not in ("spawn", "fork", "forkserver"):
        raise ValueError(f"start_method must be spawn, fork or forkserver, not {start_method!r}")
    if not join:
        raise ValueError("spawn always waits for its ranks; call it from a thread to go on")
    with started(Task(fn, args, with_result=False), Mode.SPAWN, nprocs) as job:
        job.finish()


@contextlib.contextmanager
def started(task: Task, mode: Mode, nprocs: int, **options: Any) -> Iterator[Job]:
    """A job whose ranks run one task, and then exit. The `options` are those of `Job`."""
    parcel = tasks.Packer().pack(task)
    with Job(["tasks"], nprocs, **options) as job:
        channels = [rank.channel for rank in job.ranks]
        tasks.send_settings(channels)
        tasks.send(channels, parcel, mode)
        del parcel  # it may hold copies of the arguments
        yield job


def _variables(group_timeout: Timeout | None) -> dict[str, str]:
    if group_timeout is None:
        return {}
    return {"ZMQDIST_GROUP_TIMEOUT": str(to_seconds(group_timeout, "group_timeout"))}
