"""The same calls on each library. Only numpy and that library are imported.

Every library is called the same way, in a loop: through a `functools.partial` with positional
arguments, or through a small function where a step takes several calls.
"""

import importlib
import os
from functools import partial
from pathlib import Path

import numpy as np

COMPILED_CALLS = 1000


class Distributed:
    """zmqdist and torch.distributed, which share their API."""

    def __init__(self, dist, wrap, backend="gloo", empty=np.empty):
        self.dist, self.wrap, self.empty = dist, wrap, empty
        dist.init_process_group(backend)
        self.rank, self.size, self.barrier = dist.get_rank(), dist.get_world_size(), dist.barrier
        self.reduce_tensor = dist.all_reduce

    def broadcast(self, array, root):
        return partial(self.dist.broadcast, self.wrap(array), root)

    def all_reduce(self, array):
        return partial(self.dist.all_reduce, self.wrap(array))

    def all_gather(self, output, array):
        return partial(self.dist.all_gather_single, self.wrap(output), self.wrap(array))

    def reduce_scatter(self, output, array):
        return partial(self.dist.reduce_scatter_single, self.wrap(output), self.wrap(array))

    def all_to_all(self, output, array):
        return partial(self.dist.all_to_all_single, self.wrap(output), self.wrap(array))

    def send(self, array, peer):
        return partial(self.dist.send, self.wrap(array), peer)

    def recv(self, array, peer):
        return partial(self.dist.recv, self.wrap(array), peer)

    def scan(self, array):
        return partial(self.dist.scan, array)

    def sendrecv(self, output, array):
        return partial(self.dist.sendrecv, array, 1 - self.rank, output, 1 - self.rank)

    def swap_value(self, value):
        irecv, isend, peer = self.dist.irecv_value, self.dist.isend_value, 1 - self.rank

        def exchange():
            receive, send = irecv(peer), isend(value, peer)
            send.wait()
            return receive.result()

        return exchange

    def counter(self):
        return partial(self.dist.Counter().fetch_add, 1)

    def lock(self):
        lock = self.dist.Lock()

        def hold():
            with lock:
                pass

        return hold

    def compiled_all_reduce(self):
        importlib.import_module("zmqdist.numba")
        all_reduce = self.dist.all_reduce

        def loop(array, _):
            for _ in range(COMPILED_CALLS):
                all_reduce(array)

        return loop

    def values(self, value):
        return partial(self.dist.all_gather_values, value)

    def on_objects(self, name, *arguments):
        return partial(getattr(self.dist, name), *arguments)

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

    def reduce_scatter(self, output, array):
        return partial(self.world.Reduce_scatter_block, array, output)

    def all_to_all(self, output, array):
        return partial(self.world.Alltoall, array, output)

    def send(self, array, peer):
        return partial(self.world.Send, array, peer)

    def recv(self, array, peer):
        return partial(self.world.Recv, array, peer)

    def scan(self, array):
        return partial(self.world.Scan, self.in_place, array)

    def sendrecv(self, output, array):
        return partial(self.world.Sendrecv, array, 1 - self.rank, 0, output, 1 - self.rank)

    def swap_value(self, value):
        irecv, isend, peer = self.world.irecv, self.world.isend, 1 - self.rank

        def exchange():
            receive, send = irecv(None, peer), isend(value, peer)
            send.wait()
            return receive.wait()

        return exchange

    def counter(self):
        window, one, before = self._window(), np.ones(1, np.int64), np.zeros(1, np.int64)
        window.Lock_all()

        def fetch_add():
            window.Fetch_and_op(one, before, 0)
            window.Flush(0)
            return before[0]

        return fetch_add

    def lock(self):
        window = self._window()
        return lambda: (window.Lock(0), window.Unlock(0))

    def _window(self):
        """In shared memory, which is MPI's fastest kind."""
        from mpi4py import MPI

        window = MPI.Win.Allocate_shared(8, 8, comm=self.world)
        window.tomemory()[:] = bytes(8)
        self.barrier()
        return window

    def compiled_all_reduce(self):
        from numba_mpi import allreduce

        def loop(array, output):
            for _ in range(COMPILED_CALLS):
                allreduce(array, output)

        return loop

    def values(self, value):
        return partial(self.world.allgather, value)

    all_gather_object = values

    def on_objects(self, name, *arguments):
        method = {"broadcast": "bcast", "all": "alltoall"}.get(verb := name.partition("_")[0], verb)
        if verb == "recv":  # whose first argument is a buffer
            arguments = (None, *arguments)
        return partial(getattr(self.world, method), *arguments)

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


class DeepSpeed(Distributed):
    """Its shared-memory operator, without its Python wrappers. zmqdist does all but that call."""

    def __init__(self, dist, torch):
        super().__init__(dist, torch.from_numpy)
        from deepspeed.ops.op_builder import ShareMemCommBuilder

        job = os.environ["MASTER_PORT"] = str(dist.broadcast_value(os.getpid()))  # names its files
        kernels = ShareMemCommBuilder().load(verbose=False)
        kernels.initialize(self.size, self.rank)
        self.barrier()
        for file in Path("/dev/shm").glob(f"deepspeed_allreduce_buffer_*_{job}_{self.rank}"):
            file.unlink()  # it never does so itself
        self.reduce_tensor = torch.ops.deepspeed.inference_all_reduce_.default


def connect(library):
    if library == "mpi":
        return Mpi()
    if library in ("numpy", "shared"):
        import zmqdist

        empty = zmqdist.empty if library == "shared" else np.empty
        return Distributed(zmqdist, lambda array: array, empty=empty)
    import torch
    import torch.distributed

    if library in ("tensors", "deepspeed"):
        import zmqdist

        if library == "deepspeed":
            return DeepSpeed(zmqdist, torch)
        return Distributed(zmqdist, torch.from_numpy)
    return Distributed(torch.distributed, torch.from_numpy, backend=library)
