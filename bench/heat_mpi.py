"""examples/heat.py on mpi4py, with the same arithmetic and calls: heat_mpi.py SIZE STEPS"""

import runpy
import sys
import time
import types
from pathlib import Path

import numpy as np
from mpi4py import MPI

sys.modules["zmqdist"] = types.ModuleType("zmqdist")  # not installed here, and not called
heat = runpy.run_path(str(Path(__file__).parents[1] / "examples/heat.py"))
world = MPI.COMM_WORLD


def exchange_halos(band, rank, ranks):
    requests = []
    if rank > 0:
        requests += [world.Irecv(band[0], rank - 1), world.Isend(band[1], rank - 1)]
    if rank < ranks - 1:
        requests += [world.Irecv(band[-1], rank + 1), world.Isend(band[-2], rank + 1)]
    MPI.Request.Waitall(requests)


def main(size, steps):
    rank, ranks, relax = world.rank, world.size, heat["relax"]
    band = heat["cold_band"](len(range(rank, size, ranks)), size, rank == 0)
    change = np.zeros(1)
    world.Barrier()
    start = time.perf_counter()
    for _ in range(steps):
        exchange_halos(band, rank, ranks)
        change[0] = relax(band)
        world.Allreduce(MPI.IN_PLACE, change, MPI.MAX)
    seconds = (time.perf_counter() - start) / steps

    bands = world.gather(band[1:-1, 1:-1])
    if rank == 0:
        plate = np.concatenate(bands)
        print(f"mean {plate.mean():.9f}, last change {change[0]:.9f}, {seconds:.3e} s a step")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
