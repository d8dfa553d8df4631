"""One rank of one contender. It idles on a socket, and times the calls that it is told to.

    worker.py LIBRARY SOCKET

LIBRARY is "mpi" or "deepspeed"; zmqdist on "numpy", "shared" or "tensors"; or a backend of
torch.distributed. It runs in the MPI environments too, where zmqdist is not installed.
"""

import itertools
import sys
import time
from functools import partial
from multiprocessing.connection import Client

import numpy as np
from libraries import COMPILED_CALLS, connect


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
        case "broadcast_value" | "gather_values" | "scatter_values":
            value = [record] * ranks if operation == "scatter_values" else record
            calls = [library.on_objects(operation, value, root) for root in others]
            for root, call in enumerate(calls):
                received = call()
                if operation != "gather_values":
                    assert received["rank"] == root
                elif root == rank:
                    assert [each["rank"] for each in received] == list(others)
            return calls
        case "send_value":
            send = library.on_objects("send_value", record, 1 - rank)
            receive = library.on_objects("recv_value", 1 - rank)
            send()
            assert receive()["rank"] == 1 - rank
            return [receive, send] if rank else [send, receive]
        case "all_to_all_values":
            call = library.on_objects(operation, [record | {"to": other} for other in others])
            assert [(each["rank"], each["to"]) for each in call()] == [(n, rank) for n in others]
            return [call]
        case "isend_value":
            call = library.swap_value(record)
            assert call()["rank"] == 1 - rank
            return [call]
        case "Counter":
            call = library.counter()
            assert sorted(library.values(int(call()))()) == list(others)
            return [call]
        case "Lock":
            return [library.lock()]
        case "numba":
            import numba

            loop, array, output = numba.njit(library.compiled_all_reduce()), np.ones(1), np.zeros(1)
            loop(array, output)  # ours is in place, and so doubles each time
            assert (array[0], output[0]) in [(1, 2), (2.0**COMPILED_CALLS, 0)]
            array[:] = 0
            return [partial(loop, array, output)]
        case "bfloat16":
            tensor = library.wrap(np.ones(size // 2, np.float32)).bfloat16()
            library.reduce_tensor(tensor)
            assert (tensor == ranks).all()
            return [partial(library.reduce_tensor, tensor.zero_())]
        case "scan":
            call = library.scan(array)
            call()
            assert np.array_equal(array, sum(pattern(other, count) for other in range(rank + 1)))
            array[:] = 0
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
        case "halo" | "sendrecv":
            expected = pattern(1 - rank, count)
        case "all_gather":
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
    seconds = time.perf_counter() - start
    library.barrier()  # MPICH serves a peer's lock only from inside a call
    return seconds / len(sequence)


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
