"""Decides which worker gets how many tasks, and when they are taken back.

A batch is sized to take about `_BATCH_SECONDS`, going by the one before it. If its tasks turn out
slower, those that have not started are taken back as soon as another worker has nothing to do.
"""

from __future__ import annotations

import itertools
from collections import Counter, deque
from typing import NamedTuple

from zmqdist.base import clock
from zmqdist.futures.payloads import Payload
from zmqdist.futures.process import Batch, Worker
from zmqdist.futures.work import Run

_BATCH_SECONDS = 0.005
_LEAST_SHARE_SECONDS = 0.0005  # dividing up less than this costs more than it saves
_GROWTH = 64  # from one batch's size to the next
_MOST_BYTES = 2**20
_MOST_FILES = 64


class Settings(NamedTuple):
    max_workers: int
    max_tasks_per_child: float
    task_timeout: float
    environment: dict[str, str]
    cpus: list[list[int] | None]
    """For each place that a worker can take: the CPUs to bind it to."""
    maps_files: bool = False
    """A read-only `np.memmap` travels as its file, and not as a copy."""


def worker_for(run: Run, workers: list[Worker], settings: Settings) -> Worker | None:
    """An idle one. Otherwise quick tasks may wait behind others, so that no worker waits for us."""
    busy = None
    for worker in workers:
        if worker.is_set_up and not worker.is_leaving and _room(worker, settings) > 0:
            if not (batches := worker.batches):
                return worker
            if len(batches) == 1 and _is_quick(run) and _is_on_time(batches[0]):
                busy = worker
    return busy if len(workers) >= settings.max_workers else None


def batch_size(queue: deque[Run], worker: Worker, workers: list[Worker], settings: Settings) -> int:
    """For the tasks at the head of the queue. The last ones are divided among the free workers."""
    run = queue[0]
    count = min(len(run.tasks), _room(worker, settings))
    if run.work.chunksize:
        count = min(count, run.work.chunksize)
    else:
        free = settings.max_workers - (
            0 if worker.batches else sum(bool(w.batches) for w in workers)
        )
        share = len(run.tasks) if len(queue) > 1 else -(-len(run.tasks) // free)
        pace = run.work.pace
        count = min(count, max(share, _LEAST_SHARE_SECONDS / max(pace.seconds, 1e-9)), pace.most)
    if run.has_payloads and count > 1:
        size = files = 0
        for index, task in enumerate(run.tasks[: int(count)]):
            if size > _MOST_BYTES or files > _MOST_FILES:
                return index
            if type(task) is Payload:
                size += sum(stored.size for stored in task.stored if not stored.is_reused)
                files += len(task.stored) + len(task.descriptors.files) > 0
    return int(count)


def note_end(batch: Batch, seconds: float) -> None:
    if count := len(batch.run.tasks):
        pace = batch.run.work.pace
        pace.seconds = seconds / count
        scale = min(_GROWTH, _BATCH_SECONDS / max(seconds, 1e-9), _MOST_BYTES / max(batch.size, 1))
        pace.most = max(1, int(count * scale))


def batches_to_share(workers: list[Worker], settings: Settings) -> list[Batch]:
    """With an empty queue: the batches whose tasks should go to other workers."""
    has_idle = any(w.is_set_up and not (w.batches or w.is_leaving) for w in workers)
    if not has_idle and len(workers) >= settings.max_workers:
        return []
    late: list[Batch] = []
    for worker in workers:
        if worker.batches and not worker.is_leaving and not _is_on_time(first := worker.batches[0]):
            late += itertools.islice(worker.batches, 1, None)
            if 0 < first.journal.started < len(first.run.tasks):
                first.run.work.pace.most = 1
                late.append(first)
    return late


def workers_to_start(queue: deque[Run], workers: list[Worker], settings: Settings) -> int:
    room = settings.max_workers - len(workers)
    if not (room and queue):
        return 0
    waiting = sum(len(run.tasks) for run in itertools.islice(queue, settings.max_workers))
    return min(room, waiting - sum(not (w.is_set_up or w.is_leaving) for w in workers))


def free_place(workers: list[Worker], settings: Settings) -> int:
    """One on the CPUs that have the fewest workers, so that a few of them use all NUMA nodes."""
    taken = {worker.place for worker in workers}
    crowds = Counter(str(settings.cpus[place]) for place in taken)
    free = (place for place in range(settings.max_workers) if place not in taken)
    return min(free, key=lambda place: crowds[str(settings.cpus[place])])


def _room(worker: Worker, settings: Settings) -> float:
    """For how many more tasks in its life."""
    held = sum(len(batch.run.tasks) for batch in worker.batches)
    return settings.max_tasks_per_child - worker.tasks_done - held


def _is_quick(run: Run) -> bool:
    return run.work.pace.seconds < _BATCH_SECONDS


def _is_on_time(batch: Batch) -> bool:
    return clock.monotonic() - batch.sent_at < 4 * _BATCH_SECONDS
