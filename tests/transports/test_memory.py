"""Memory in use does not grow with the size of a message."""

import os
import resource

import numpy as np

import zmqdist as dist
from tests.jobs import on_new_ranks

MIB = 2**20


def segments():
    """The bytes that back each segment that this process has open."""
    found = {}
    for entry in os.scandir("/proc/self/fd"):
        if os.path.exists(entry.path) and ".segment" in os.readlink(entry.path):
            status = os.stat(entry.path)
            found[status.st_ino] = status.st_blocks * 512
    return found


def test_eight_ranks_fit_in_32_mib_whatever_they_send():
    def rank():
        dist.barrier()
        before = segments()
        array = np.arange(10 * MIB, dtype="int32")
        dist.all_reduce(array)
        dist.broadcast(array, 3)
        assert np.array_equal(array[::1009], 8 * np.arange(0, 10 * MIB, 1009))
        dist.all_to_all_single(np.empty(2 * MIB, "int32"), array[: 2 * MIB])
        dist.all_gather_single(array, array[: len(array) // 8].copy())
        return before, segments()

    results = dist.launch(rank, 8)
    assert all(before == after == results[0][0] for before, after in results)
    assert 0 < sum(results[0][0].values()) <= 32 * MIB


def test_zeromq_holds_only_a_few_chunks_of_a_large_message():
    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    def rank():
        array = np.arange(16 * MIB)
        before = peak()
        dist.all_reduce(array)
        return int(array[-1]), peak() - before < 32 * MIB

    assert on_new_ranks(2, rank, transport="zmq") == [(2 * (16 * MIB - 1), True)] * 2
