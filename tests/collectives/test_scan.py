"""`scan` against numpy's `accumulate`."""

import numpy as np
import pytest

import zmqdist as dist
from tests.jobs import TRANSPORTS, on_each_rank
from zmqdist import ReduceOp

FLOATS, INTEGERS = ["float16", "float32", "float64"], ["int8", "uint16", "int64"]
OPS = [
    (ReduceOp.SUM, np.add, [*FLOATS, *INTEGERS, "complex64", "m8[s]"]),
    (ReduceOp.PRODUCT, np.multiply, FLOATS + INTEGERS),
    (ReduceOp.MIN, np.minimum, [*FLOATS, *INTEGERS, "bool"]),
    (ReduceOp.MAX, np.maximum, [*FLOATS, *INTEGERS, "bool"]),
    (ReduceOp.BAND, np.bitwise_and, [*INTEGERS, "bool"]),
    (ReduceOp.BOR, np.bitwise_or, [*INTEGERS, "bool"]),
    (ReduceOp.BXOR, np.bitwise_xor, [*INTEGERS, "bool"]),
]


def rows(size, count, dtype):
    return np.random.default_rng(count).integers(-3, 5, (size, count)).astype(dtype)


@on_each_rank(3, TRANSPORTS)
def test_each_rank_gets_the_result_of_those_up_to_it_or_before_it(rank, size):
    for op, function, dtypes in OPS:
        for dtype, count in [(d, n) for d in dtypes for n in (0, 3, 5000)]:
            given = rows(size, count, dtype)
            expected = function.accumulate(given).astype(dtype)
            dist.scan(inclusive := given[rank].copy(), op)
            np.testing.assert_array_equal(inclusive, expected[rank], strict=True)
            dist.scan(before := given[rank].copy(), op, exclusive=True)
            np.testing.assert_array_equal(function(before, given[rank]), expected[rank])
            if rank:
                np.testing.assert_array_equal(before, expected[rank - 1])


@on_each_rank(3, TRANSPORTS)
def test_strided_arrays_shared_memory_subgroups_and_work(rank, size):
    given, pair = rows(size, 6000, "int32"), dist.new_group([1, 2])
    own = dist.empty(6000, "int32")
    own[:] = given[rank]
    dist.scan(own, async_op=True).wait()
    assert (own == given.cumsum(0)[rank]).all()
    own = given[rank].copy()
    dist.scan(own[::-2], exclusive=True)
    assert (own[1::2] == given[:rank, 1::2].sum(0)).all() and (own[::2] == given[rank, ::2]).all()
    dist.scan(mean := np.array(2.0 * rank), "avg")
    assert mean == rank
    if rank:
        dist.scan(x := np.array(rank), group=pair)
        assert x == [1, 3][rank - 1]


@on_each_rank(3)
def test_a_scan_that_has_no_result_or_differs_among_the_ranks_is_refused(rank, size):
    x = np.ones(2)
    with pytest.raises(ValueError, match="AVG has no identity"):
        dist.scan(x, ReduceOp.AVG, exclusive=True)
    with pytest.raises(ValueError, match="MIN has no identity"):
        dist.scan(np.zeros(1, "M8[s]"), ReduceOp.MIN, exclusive=True)
    with pytest.raises(dist.MismatchError, match="exclusive"):
        dist.scan(x, exclusive=rank == 0)
    with pytest.raises(dist.MismatchError, match=r"(?s)scan.*all_reduce|all_reduce.*scan"):
        (dist.scan if rank == size - 1 else dist.all_reduce)(x)
    assert (x == 1).all()
