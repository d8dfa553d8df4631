"""One rank of one contender. It idles on a socket, and times the calls that it is told to.

    worker.py LIBRARY SOCKET

It imports only numpy and its own library, so that it runs in the MPI environments too. Every
library is called the same way: a `functools.partial` with positional arguments, in a loop.
"""

import itertools
import sys
import time
from functools import partial
from multiprocessing.connection import Client

import numpy as np


class Distributed:
    """zmqdist and torch.distributed, which share their API."""

    def __init__(self, dist, wrap):
        self.dist, self.wrap = dist, wrap
        dist.init_process_group("gloo")
        self.rank, self.size, self.barrier = dist.get_rank(), dist.get_world_size(), dist.barrier

    def broadcast(self, array, root):
        return partial(self.dist.broadcast, self.wrap(array), root)

    def all_reduce(self, array):
        return partial(self.dist.all_reduce, self.wrap(array))

    def all_gather(self, output, array):
        return partial(self.dist.all_gather_single, self.wrap(output), self.wrap(array))

    def all_gather_list(self, output, array):
        outputs = [self.wrap(part) for part in np.split(output, self.size)]
        return partial(self.dist.all_gather, outputs, self.wrap(array))

    def reduce_scatter(self, output, array):
        return partial(self.dist.reduce_scatter_single, self.wrap(output), self.wrap(array))

    def all_to_all(self, output, array):
        return partial(self.dist.all_to_all_single, self.wrap(output), self.wrap(array))

    def send(self, array, peer):
        return partial(self.dist.send, self.wrap(array), peer)

    def recv(self, array, peer):
        return partial(self.dist.recv, self.wrap(array), peer)

    def values(self, value):
        return partial(self.dist.all_gather_values, value)


class Mpi:
    def __init__(self):
        from mpi4py import MPI

        self.in_place, self.world = MPI.IN_PLACE, MPI.COMM_WORLD
        self.rank, self.size, self.barrier = self.world.rank, self.world.size, self.world.Barrier

    def broadcast(self, array, root):
        return partial(self.world.Bcast, array, root)

    def all_reduce(self, array):
        return partial(self.world.Allreduce, self.in_place, array)

    def all_gather(self, output, array):
        return partial(self.world.Allgather, array, output)

    all_gather_list = all_gather

    def reduce_scatter(self, output, array):
        return partial(self.world.Reduce_scatter_block, array, output)

    def all_to_all(self, output, array):
        return partial(self.world.Alltoall, array, output)

    def send(self, array, peer):
        return partial(self.world.Send, array, peer)

    def recv(self, array, peer):
        return partial(self.world.Recv, array, peer)

    def values(self, value):
        return partial(self.world.allgather, value)


def connect(library):
    if library == "mpi":
        return Mpi()
    if library == "gloo":
        import torch
        import torch.distributed

        return Distributed(torch.distributed, torch.from_numpy)
    import zmqdist

    return Distributed(zmqdist, lambda array: array)


def pattern(rank, count):
    """Values that differ by rank and by position, and whose sums are exact in float32."""
    return np.resize(np.arange(8191, dtype=np.float32), count) + rank


def prepare(library, operation, size):
    """The calls to repeat, after checking their results once. `size` is one piece's bytes."""
    rank, ranks, count = library.rank, library.size, size // 4
    others = range(ranks)
    array = pattern(rank, count)
    match operation:
        case "barrier":
            return [library.barrier]
        case "copy":
            import shm

            output = np.ones_like(array)
            return [partial(shm.copy, output, array, size >= 2**23)]
        case "all_gather_values":
            call = library.values({"rank": rank, "loss": 0.25, "name": "step"})
            assert [value["rank"] for value in call()] == list(others)
            return [call]
        case "broadcast":
            calls = [library.broadcast(array, root) for root in others]
            for root, call in enumerate(calls):
                array[:] = pattern(rank, count)
                call()
                assert np.array_equal(array, pattern(root, count))
            return calls
        case "ping_pong":
            calls = [library.send(array, 1 - rank), library.recv(array, 1 - rank)]
            calls = calls[::-1] if rank else calls
            calls[0]()
            assert np.array_equal(array, pattern(0, count))
            array += rank
            calls[1]()
            assert np.array_equal(array, pattern(1, count))
            return calls
        case "all_reduce":
            call = library.all_reduce(array)
            call()
            assert np.array_equal(array, sum(pattern(other, count) for other in others))
            array[:] = 0  # so that repeating it does not overflow
            return [call]
        case "all_gather" | "all_gather_list":
            expected = np.concatenate([pattern(other, count) for other in others])
        case "reduce_scatter" | "all_to_all":
            array = pattern(rank, count * ranks)
            mine = [np.split(pattern(other, count * ranks), ranks)[rank] for other in others]
            expected = sum(mine) if operation == "reduce_scatter" else np.concatenate(mine)
    output = np.zeros_like(expected)
    call = getattr(library, operation)(output, array)
    call()
    assert np.array_equal(output, expected)
    return [call]


def seconds_per_call(library, calls, repeats):
    for call in calls:  # refills the caches after the other contenders' turns
        call()
    sequence = list(itertools.chain.from_iterable([calls] * repeats))
    library.barrier()
    start = time.perf_counter()
    for call in sequence:
        call()
    return (time.perf_counter() - start) / len(sequence)


def main():
    library, calls = connect(sys.argv[1]), []
    with Client(sys.argv[2]) as conductor:
        while order := conductor.recv():
            if order[0] == "prepare":
                del calls[:]
                calls += prepare(library, *order[1:])
                conductor.send(None)
            else:
                conductor.send(seconds_per_call(library, calls, order[1]))


if __name__ == "__main__":
    main()
