"""`zmqdist bench`: a quick table for this machine, each row printed as soon as it is measured."""

import os
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from zmqdist.api import collectives, groups, reductions
from zmqdist.base.units import KIB, MIB, format_bytes
from zmqdist.launcher.functions import launch
from zmqdist.transports.reduce_op import ReduceOp

_SIZES = (8, KIB, 64 * KIB, MIB, 16 * MIB)
_BATCH_SECONDS, _BATCHES = 0.02, 5
_MOST_MEMORY = 2**31  # all_gather's outputs grow with the square of the ranks
_SCALING = [*(("all_reduce", size) for size in (8, 64 * KIB, 16 * MIB)), ("broadcast", 16 * MIB)]
_PLOT_KINDS = (".png", ".svg", ".pdf")

Calls = list[Callable[[], object]]


def show(ranks: int) -> None:
    print(f"Microseconds for each call: {ranks} ranks, float32, median of {_BATCHES} batches")
    print(f"{'':14}{'broadcast':>12}{'all_gather':>12}{'all_reduce':>12}  transport", flush=True)
    launch(_measure, ranks)


def show_scaling(most: int, plot: str) -> None:
    """Each number of ranks is a job of its own, so that it is placed as a user's would be."""
    if most < 2:
        raise ValueError("--scaling needs 2 ranks or more; give -n")
    folder = os.path.dirname(os.path.abspath(plot))
    if not os.access(folder, os.W_OK) or not plot.lower().endswith(_PLOT_KINDS):
        raise ValueError(f"{plot!r} must be a {' or '.join(_PLOT_KINDS)} file in a writable folder")
    counts = sorted({*(2**n for n in range(1, most.bit_length())), most})
    labels = [f"{operation} {format_bytes(size)}" for operation, size in _SCALING]
    print(f"Microseconds for each call: float32, median of {_BATCHES} batches")
    print("ranks" + "".join(f"{label:>20}" for label in labels), flush=True)
    rows = []
    for ranks in counts:
        rows.append(launch(_measure_scaling, ranks)[0])
        print(f"{ranks:5}" + "".join(f"{each:20,.2f}" for each in rows[-1]), flush=True)
    _plot(plot, counts, dict(zip(labels, zip(*rows, strict=True), strict=True)))


def _measure_scaling() -> list[float]:
    def calls_for(operation: str, size: int) -> Calls:
        array = np.full(size // 4, 0, np.float32)
        if operation == "all_reduce":
            return [partial(reductions.all_reduce, array)]
        return [partial(collectives.broadcast, array, root) for root in (0, last)]

    last = groups.get_world_size() - 1
    return [_seconds(calls_for(*case)) * 1e6 for case in _SCALING]


def _plot(path: str, counts: list[int], columns: dict[str, tuple[float, ...]]) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        print("The plot needs matplotlib: pip install 'zmqdist[plot]'")
        return
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    for label, times in columns.items():
        axes.loglog(counts, times, "o-", label=label)
    axes.set(xlabel="ranks", ylabel="µs for each call")
    axes.set_xticks(counts, list(map(str, counts)))
    axes.set_xticks([], minor=True)
    axes.legend()
    figure.savefig(path)
    print(f"The plot is in {path}")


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
            format_bytes(size), [broadcasts, [all_gather], [partial(reductions.all_reduce, array)]]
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
        reductions.all_reduce(slowest, ReduceOp.MAX)
        return float(slowest)

    repeats = 1
    for _ in range(2):
        repeats = max(1, int(_BATCH_SECONDS / batch(repeats) / len(calls)))
    return statistics.median(batch(repeats) for _ in range(_BATCHES))
