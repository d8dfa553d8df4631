"""Times the alternatives for each size in zmqdist/transports/tuning.py.

    python -m bench.sweep [--ranks N] [SETTING ...]

One job holds a group for each value and times them in turns. Figures are µs for each call.
"""

import argparse
import statistics
import time
from functools import partial

import numpy as np
from msgspec.structs import asdict

import zmqdist as dist
from bench.timing import in_turns
from zmqdist.base.units import KIB, MIB, format_bytes

NEVER = 2**40
MOVES = ("broadcast", "all_gather", "all_reduce")
SWEEPS = {  # the values to try, on which operations and sizes
    "zmq_below": ([0, NEVER], ["all_reduce"], [8, KIB, 64 * KIB, MIB]),
    "mailbox": ([0, KIB, 8 * KIB, 32 * KIB], ["all_reduce"], [8, KIB, 8 * KIB, 32 * KIB]),
    "slot": (
        [n * KIB for n in (16, 32, 64, 128, 256, 512, 1024)],
        MOVES,
        [64 * KIB, MIB, 16 * MIB],
    ),
    "slice_from": (
        [0, NEVER],
        ["all_reduce"],
        [16 * KIB, 64 * KIB, 256 * KIB, MIB, 16 * MIB, 128 * MIB],
    ),
    "stream_from": ([0, NEVER], MOVES[:2], [MIB, 2 * MIB, 4 * MIB, 8 * MIB, 16 * MIB, 128 * MIB]),
    "kernel_from": (
        [0, NEVER],
        ["all_to_all", "scatter", "halo"],
        [n * KIB for n in (256, 512, 1024, 2048, 4096, 16384)],
    ),
    "bulk_ring": (
        [n * KIB for n in (64, 256, 512, 2048)],
        ["ping_pong"],
        [64 * KIB, MIB, 16 * MIB],
    ),
}


def calls_for(operation, size, group):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    array = np.full(size // 4, 0, np.float32)
    if operation == "broadcast":
        return [partial(dist.broadcast, array, root, group) for root in range(ranks)]
    if operation == "all_gather":
        return [partial(dist.all_gather_single, np.tile(array, ranks), array, group)]
    if operation == "all_reduce":
        return [partial(dist.all_reduce, array, dist.ReduceOp.SUM, group)]
    pieces, outputs = np.tile(array, (2, ranks, 1))
    if operation == "all_to_all":
        return [partial(dist.all_to_all_single, outputs, pieces, None, None, group)]
    if operation == "scatter":
        inputs = {rank: pieces}
        return [partial(dist.scatter, array, inputs.get(src), src, group) for src in range(ranks)]
    if operation == "halo":
        starts = [(dist.irecv, outputs[0]), (dist.isend, array)]
        return [lambda: dist.wait_all([start(each, rank ^ 1, group) for start, each in starts])]
    calls = [partial(call, array, rank ^ 1, group) for call in (dist.send, dist.recv)]
    return calls[::-1] if rank % 2 else calls


def microseconds(calls, size):
    sequence = calls * max(2, min(500, 64 * MIB // size))
    dist.barrier()
    start = time.perf_counter()
    for call in sequence:
        call()
    return (time.perf_counter() - start) / len(sequence) * 1e6


def sweep(setting):
    values, operations, sizes = SWEEPS[setting]
    groups = []
    for value in values:
        options = dist.ProcessGroup.Options()
        options._sizes = asdict(dist.group.WORLD._member.communicator.sizes) | {setting: value}
        groups.append(dist.new_group(pg_options=options))
    lines = [
        f"{setting:24}"
        + "".join(f"{'never' if v == NEVER else format_bytes(v):>10}" for v in values)
    ]
    for operation in operations:
        for size in sizes:
            measures = {
                value: partial(microseconds, calls_for(operation, size, group), size)
                for value, group in zip(values, groups, strict=True)
            }
            samples = in_turns(measures, 7).values()
            medians = "".join(f"{statistics.median(each):10.2f}" for each in samples)
            lines.append(f"{operation + ' ' + format_bytes(size):24}{medians}")
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("settings", nargs="*", help=", ".join(SWEEPS))
    arguments = parser.parse_args()
    for name in arguments.settings or SWEEPS:
        print(dist.launch(sweep, arguments.ranks, (name,))[0], end="\n\n")
