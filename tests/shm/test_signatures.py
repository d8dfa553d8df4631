"""The hashes by which ranks compare their calls: calls that differ must never look alike."""

import itertools
import mmap

import numpy as np

from shm.requests import collective
from tests.shm.lone import lone_engine

DTYPES = ("uint8", "int32", "int64", "float32", "float64")
SHAPES = [(n,) for n in range(20)] + list(itertools.product(range(1, 5), repeat=2)) + [()]


def test_no_two_small_calls_have_one_signature():
    size, signatures = 8, {}

    def note(work, *call):
        assert signatures.setdefault(collective(work).signature, call) == call

    with lone_engine(0, size) as engine:
        for dtype, shape in itertools.product(DTYPES, SHAPES):
            array, whole = np.zeros(shape, dtype), np.zeros((size, *shape), dtype)
            note(engine.all_gather_single(whole, array, True), "all_gather", dtype, shape)
            for root in range(size):
                note(engine.broadcast(array, root, None, True), "broadcast", dtype, shape, root)
            for op in range(5) if dtype.startswith("float") else (0, *range(2, 8)):
                note(engine.all_reduce(array, op, True), "all_reduce", dtype, shape, op)
                for root in range(size):
                    work = engine.reduce(array, op, root, None, True)
                    note(work, "reduce", dtype, shape, op, root)
    assert len(signatures) > 10_000


def test_no_swap_of_two_sizes_leaves_the_balance_at_zero():
    """Two sizes can be swapped unnoticed if the two ranks' terms differ alike for both."""
    memory, differences = np.zeros(40_000), set()
    for start in range(0, len(memory), 5000):
        with lone_engine(1, 3) as first, lone_engine(2, 3) as second:
            for length in range(start + 1, start + 5001):
                one, other = (
                    collective(engine.scatter(memory[:length], None, 0, None, True)).balance
                    for engine in (first, second)
                )
                differences.add((one - other) % 2**64)
    assert len(differences) == len(memory)


def test_a_huge_broadcast_among_many_ranks_starts():
    untouched = mmap.mmap(-1, 2**35, mmap.MAP_PRIVATE, mmap.PROT_READ)
    with lone_engine(0, 512) as engine:
        work = engine.broadcast(np.frombuffer(untouched, np.uint8), 0, None, True)
        assert collective(work).has_begun
