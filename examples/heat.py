"""Heat spreading over a square plate: a 2-D stencil with halo exchange.

    zmqdist run -n 4 examples/heat.py [--size 256] [--steps 2000]

The top edge is held at 100 degrees and the other edges at 0. Each rank owns a band of rows, with
one more row on each side, the halo, that holds a copy of its neighbour's nearest row. At the end
rank 0 repeats the work alone, and checks that it gets the same numbers.
"""

import argparse
import sys
import time

import numpy as np

import zmqdist as dist


def cold_band(rows, size, is_top):
    band = np.zeros((rows + 2, size + 2))
    band[0] = 100 * is_top
    return band


def relax(band):
    """Replace each point with the mean of its four neighbours. Returns the largest change."""
    new = (band[:-2, 1:-1] + band[2:, 1:-1] + band[1:-1, :-2] + band[1:-1, 2:]) * 0.25
    change = np.abs(new - band[1:-1, 1:-1]).max()
    band[1:-1, 1:-1] = new
    return change


def exchange_halos(band, rank, ranks):
    works = []
    if rank > 0:
        works += [dist.irecv(band[0], rank - 1), dist.isend(band[1], rank - 1)]
    if rank < ranks - 1:
        works += [dist.irecv(band[-1], rank + 1), dist.isend(band[-2], rank + 1)]
    for work in works:
        work.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--size", type=int, default=256, help="points along each side")
    parser.add_argument("--steps", type=int, default=2000)
    options = parser.parse_args()
    dist.init_process_group()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if options.size < ranks or options.steps < 1:
        sys.exit(f"--size must be at least the {ranks} ranks, and --steps at least 1")

    band = cold_band(len(range(rank, options.size, ranks)), options.size, rank == 0)
    change = np.zeros(1)
    dist.barrier()
    start = time.perf_counter()
    for _ in range(options.steps):
        exchange_halos(band, rank, ranks)
        change[0] = relax(band)
        dist.all_reduce(change, dist.ReduceOp.MAX)
    seconds = (time.perf_counter() - start) / options.steps

    dist.gather_object(band[1:-1, 1:-1], bands := [None] * ranks)
    if rank == 0:
        plate, alone = np.concatenate(bands), cold_band(options.size, options.size, True)
        print(f"mean {plate.mean():.9f}, last change {change[0]:.9f}, {seconds:.3e} s a step")
        for _ in range(options.steps):
            relax(alone)
        if not np.array_equal(plate, alone[1:-1, 1:-1]):
            sys.exit("one process gets other numbers")
        print("one process gets the same numbers")


if __name__ == "__main__":
    main()
