"""One rank of one contender. It idles on a socket, and times the calls that it is told to.

    worker.py LIBRARY SOCKET

LIBRARY is "mpi"; zmqdist on "numpy", "shared" or "tensors"; or a backend of torch.distributed.
It imports only numpy and its own library, so that it runs in the MPI environments too. Every
library is called the same way, in a loop: through a `functools.partial` with positional arguments,
or through a small function where a step takes several calls.
"""

import itertools
import sys
import time
from functools import partial
from multiprocessing.connection import Client

import numpy as np


class Distributed:
    """zmqdist and torch.distributed, which share their API."""

    def __init__(self, dist, wrap, backend="gloo", empty=np.empty):
        self.dist, self.wrap, self.empty = dist, wrap, empty
        dist.init_process_group(backend)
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

    def sum_value(self, value):
        return partial(self.dist.all_reduce_value, value)

    def async_all_reduce(self, array):
        all_reduce, array = self.dist.all_reduce, self.wrap(array)
        return lambda: all_reduce(array, async_op=True).wait()

    def halo(self, output, array):
        irecv, isend, peer = self.dist.irecv, self.dist.isend, 1 - self.rank
        output, array = self.wrap(output), self.wrap(array)

        def exchange():
            receive, send = irecv(output, peer), isend(array, peer)
            receive.wait()
            send.wait()

        return exchange

    def broadcast_object(self, value, root):
        broadcast = self.dist.broadcast_object_list

        def call():
            broadcast(box := [value], root)
            return box[0]

        return call

    def all_gather_object(self, value):
        all_gather, size = self.dist.all_gather_object, self.size

        def call():
            all_gather(values := [None] * size, value)
            return values

        return call


class Mpi:
    empty = staticmethod(np.empty)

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

    all_gather_object = values

    def sum_value(self, value):
        return partial(self.world.allreduce, value)

    def async_all_reduce(self, array):
        all_reduce, in_place = self.world.Iallreduce, self.in_place
        return lambda: all_reduce(in_place, array).Wait()

    def halo(self, output, array):
        irecv, isend, peer = self.world.Irecv, self.world.Isend, 1 - self.rank

        def exchange():
            receive, send = irecv(output, peer), isend(array, peer)
            receive.Wait()
            send.Wait()

        return exchange

    def broadcast_object(self, value, root):
        return partial(self.world.bcast, value, root)


def register_null_backend(torch):
    """One that does nothing, to show what torch.distributed itself costs."""

    class Done(torch.distributed.Work):
        def wait(self, timeout=None):
            return True

    class Null(torch.distributed.ProcessGroup):
        def allreduce(self, tensors, opts=None):
            return Done()

        def barrier(self, opts=None):
            return Done()

    torch.distributed.Backend.register_backend(
        "null", lambda store, rank, size, timeout: Null(rank, size), devices=["cpu"]
    )


def connect(library):
    if library == "mpi":
        return Mpi()
    if library in ("numpy", "shared"):
        import zmqdist

        empty = zmqdist.empty if library == "shared" else np.empty
        return Distributed(zmqdist, lambda array: array, empty=empty)
    import torch
    import torch.distributed

    if library == "tensors":
        import zmqdist

        return Distributed(zmqdist, torch.from_numpy)
    if library == "null":
        register_null_backend(torch)
    return Distributed(torch.distributed, torch.from_numpy, backend=library)


def pattern(rank, count):
    """Values that differ by rank and by position, and whose sums are exact in float32."""
    return np.resize(np.arange(8191, dtype=np.float32), count) + rank


def allocated(library, contents):
    array = library.empty(contents.shape, contents.dtype)
    array[:] = contents
    return array


def prepare(library, operation, size, inputs):
    """The calls to repeat, after checking their results once. `size` is one piece's bytes.

    The arrays that the calls read are added to `inputs`.
    """
    rank, ranks, count = library.rank, library.size, size // 4
    others = range(ranks)
    pieces = ranks if operation in ("reduce_scatter", "all_to_all") else 1
    array = allocated(library, pattern(rank, count * pieces))
    inputs.append(array)
    record = {"rank": rank, "loss": 0.25, "name": "step"}
    match operation:
        case "barrier":
            return [library.barrier]
        case "copy":
            import shm

            output = np.ones_like(array)
            return [partial(shm.copy, output, array, size >= 2**23)]
        case "unchecked_all_reduce":
            return [library.all_reduce(array)]
        case "broadcast_object":
            value = record | {"weights": array} if size else record
            calls = [library.broadcast_object(value, root) for root in others]
            for root, call in enumerate(calls):
                received = call()
                assert received["rank"] == root
                assert not size or np.array_equal(received["weights"], pattern(root, count))
            return calls
        case "all_gather_values" | "all_gather_object":
            call = (library.values if "values" in operation else library.all_gather_object)(record)
            assert [value["rank"] for value in call()] == list(others)
            return [call]
        case "all_reduce_value":
            call = library.sum_value(rank + 0.5)
            assert call() == ranks**2 / 2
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
        case "all_reduce" | "async_all_reduce":
            call = getattr(library, operation)(array)
            call()
            assert np.array_equal(array, sum(pattern(other, count) for other in others))
            array[:] = 0  # so that repeating it does not overflow
            return [call]
        case "halo":
            expected = pattern(1 - rank, count)
        case "all_gather" | "all_gather_list":
            expected = np.concatenate([pattern(other, count) for other in others])
        case "reduce_scatter" | "all_to_all":
            mine = [np.split(pattern(other, count * ranks), ranks)[rank] for other in others]
            expected = sum(mine) if operation == "reduce_scatter" else np.concatenate(mine)
    output = allocated(library, np.zeros_like(expected))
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


def seconds_on_fresh_data(library, calls, repeats, inputs):
    """Each rank writes its input anew before every call, which is not timed."""
    total = 0.0
    for number, call in enumerate(calls * repeats):
        for array in inputs:
            array.fill(number)
        library.barrier()
        start = time.perf_counter()
        call()
        total += time.perf_counter() - start
    return total / (len(calls) * repeats)


def main():
    library, calls, inputs = connect(sys.argv[1]), [], []
    with Client(sys.argv[2]) as conductor:
        while order := conductor.recv():
            if order[0] == "prepare":
                del calls[:], inputs[:]
                calls += prepare(library, *order[1:], inputs)
                conductor.send(None)
            elif order[0] == "measure on fresh data":
                conductor.send(seconds_on_fresh_data(library, calls, order[1], inputs))
            else:
                conductor.send(seconds_per_call(library, calls, order[1]))


if __name__ == "__main__":
    main()
