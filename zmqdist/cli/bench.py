"""`zmqdist bench`: a quick table for this machine, each row printed as soon as it is measured."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from zmqdist.api import collectives, groups
from zmqdist.base.units import KIB, MIB, format_bytes
from zmqdist.launcher.functions import launch
from zmqdist.transports.reduce_op import ReduceOp

_SIZES = (8, KIB, 64 * KIB, MIB, 16 * MIB)
_BATCH_SECONDS, _BATCHES = 0.02, 5
_MOST_MEMORY = 2**31  # all_gather's outputs grow with the square of the ranks

Calls = list[Callable[[], object]]


def show(ranks: int) -> None:
    print(f"Microseconds for each call: {ranks} ranks, float32, median of {_BATCHES} batches")
    print(f"{'':14}{'broadcast':>12}{'all_gather':>12}{'all_reduce':>12}  transport", flush=True)
    launch(_measure, ranks)


def _measure() -> None:
    ranks = groups.get_world_size()
    _row("barrier", [[collectives.barrier]])
    for size in _SIZES:
        if size * ranks**2 > _MOST_MEMORY:
            break
        array = np.full(size // 4, 0, np.float32)
        broadcasts: Calls = [partial(collectives.broadcast, array, root) for root in range(ranks)]
        all_gather = partial(collectives.all_gather_single, np.tile(array, ranks), array)
        _row(
            format_bytes(size), [broadcasts, [all_gather], [partial(collectives.all_reduce, array)]]
        )


def _row(label: str, columns: list[Calls]) -> None:
    before = groups.transport_stats()
    columns[0][0]()
    (transport,) = (name for name, now in groups.transport_stats().items() if now != before[name])
    cells = "".join(f"{_seconds(calls) * 1e6:12,.2f}" for calls in columns)
    if groups.get_rank() == 0:
        print(f"{label:10}{cells:36}  {transport}", flush=True)


def _seconds(calls: Calls) -> float:
    def batch(repeats: int) -> float:
        sequence = calls * repeats
        collectives.barrier()
        start = time.perf_counter()
        for call in sequence:
            call()
        slowest = np.array((time.perf_counter() - start) / len(sequence))
        collectives.all_reduce(slowest, ReduceOp.MAX)
        return float(slowest)

    repeats = 1
    for _ in range(2):
        repeats = max(1, int(_BATCH_SECONDS / batch(repeats) / len(calls)))
    return statistics.median(batch(repeats) for _ in range(_BATCHES))
