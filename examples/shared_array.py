"""Four ranks work on one 1 GiB array, of which the machine holds a single copy.

    zmqdist run -n 4 examples/shared_array.py [MiB]

Each rank fills its own rows, then sums its own columns, which cross everybody's rows.
"""

import sys

import numpy as np

import zmqdist as dist

COLUMNS = 1024


def memory_in_use() -> int:
    """This process's bytes. A page that several processes map is divided among them (PSS)."""
    with open("/proc/self/smaps_rollup") as lines:
        return next(1024 * int(line.split()[1]) for line in lines if line.startswith("Pss:"))


def main() -> None:
    mebibytes = int(sys.argv[1]) if len(sys.argv) > 1 else 1024
    dist.init_process_group()
    rank, size = dist.get_rank(), dist.get_world_size()
    before = memory_in_use()

    rows = mebibytes * 2**20 // (8 * COLUMNS)
    array = dist.shared_empty((rows, COLUMNS), np.int64)
    for row in range(rank * rows // size, (rank + 1) * rows // size):
        array[row] = np.arange(row * COLUMNS, (row + 1) * COLUMNS)
    dist.barrier()  # every row is written before anybody reads it

    total = np.array_split(array, size, axis=1)[rank].sum(keepdims=True)
    dist.all_reduce(total)

    grown = sum(dist.all_gather_values(memory_in_use() - before))
    if rank == 0:
        print(f"{size} ranks share one array of {mebibytes} MiB, with the sum {total.item()}")
        print(f"their memory grew by {grown / 2**20:.0f} MiB in all")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
