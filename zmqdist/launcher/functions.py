"""Running a Python function on several ranks."""

from __future__ import annotations

import contextlib
import marshal
import math
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from zmqdist.base.units import Timeout, to_seconds
from zmqdist.errors import ProcessFailedError
from zmqdist.launcher.job import Job
from zmqdist.launcher.task import Task, pack, result_of

T = TypeVar("T")


def launch(
    fn: Callable[..., T],
    nprocs: int,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    timeout: Timeout | None = None,
) -> list[T]:
    """Run a function on several new processes that form a group, and return its results.

    Args:
        fn: The function, which may be a closure or come from a notebook. The default group is ready
            when it starts.
        nprocs: The number of ranks.
        args: Positional arguments for `fn`. Each rank gets a copy.
        kwargs: Keyword arguments for `fn`.
        timeout: Seconds or a `timedelta` for the whole job; no limit if None.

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
    with started(Task(fn, args, kwargs or {}, with_group=True), nprocs) as job:
        job.finish(seconds)
    results = []
    for rank in job.ranks:
        if rank.result is None:
            problem = f"rank {rank.number} exited with code 0 before its function had returned"
            raise ProcessFailedError(problem, rank.number, 0)
        results.append(result_of(rank.result))
    return results


def spawn(
    fn: Callable[..., object], args: Sequence[Any] = (), nprocs: int = 1, join: bool = True
) -> None:
    """Run a function on several new processes, as `torch.multiprocessing.spawn` does.

    No group is formed, but the environment is set so that `init_process_group()` needs no
    arguments.

    Args:
        fn: The function, which is called as `fn(rank, *args)`. It may be a closure.
        args: Further arguments for `fn`. Each rank gets a copy.
        nprocs: The number of ranks.
        join: Must be true, since this function always waits for the ranks.

    Raises:
        ProcessFailedError: A rank raised or died. The job has been ended, and the error holds that
            rank's traceback.
    """
    if not join:
        raise ValueError("spawn always waits for its ranks; call it from a thread to go on")
    with started(Task(fn, args, {}, with_group=False, with_result=False), nprocs) as job:
        job.finish()


@contextlib.contextmanager
def started(task: Task, nprocs: int, **options: Any) -> Iterator[Job]:
    """A job whose ranks run `task`. The `options` are those of `Job`."""
    if not callable(task.function):
        raise TypeError(f"fn must be callable, not {type(task.function).__name__}")
    if not isinstance(task.args, list | tuple):
        raise TypeError(f"args must be a tuple, not {type(task.args).__name__}")
    packed, fds = pack(task)
    path = [os.path.abspath(entry) for entry in sys.path]
    with tempfile.TemporaryFile() as file:
        marshal.dump((path, [str(argument) for argument in sys.argv], packed), file)
        file.flush()
        with Job(["task", str(file.fileno())], nprocs, fds=[file.fileno(), *fds], **options) as job:
            yield job
