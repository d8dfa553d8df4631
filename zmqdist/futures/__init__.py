"""A process pool with the interface of `concurrent.futures`.

In the caller's process:

executor.py    the public `ProcessPoolExecutor`
mapping.py     turns a `map`'s items into tasks, and yields their results in order
work.py        the tasks of one `submit` or `map`, and the `Future` of a `submit`
payloads.py    pickles a task, and stores its arrays until a worker has run it
dispatcher.py  the queue, and the thread that starts, feeds and replaces the workers
scheduling.py  which worker gets how many tasks, and when they are taken back
process.py     one worker's process, and the batches of tasks that it holds

In both processes:

messages.py    a batch, on its way to a worker
outcomes.py    what a task has returned or raised, on its way back

In a worker's process:

worker.py      runs the batches
"""

from concurrent.futures import (
    ALL_COMPLETED,
    FIRST_COMPLETED,
    FIRST_EXCEPTION,
    CancelledError,
    Future,
    TimeoutError,
    as_completed,
    wait,
)
from concurrent.futures.process import BrokenProcessPool

from zmqdist.futures.executor import ProcessPoolExecutor

__all__ = [
    "ALL_COMPLETED",
    "FIRST_COMPLETED",
    "FIRST_EXCEPTION",
    "BrokenProcessPool",
    "CancelledError",
    "Future",
    "ProcessPoolExecutor",
    "TimeoutError",
    "as_completed",
    "wait",
]
