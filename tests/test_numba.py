"""The calls inside `numba.njit` do what they do outside it."""

import sys

import numpy as np
import pytest

import zmqdist as dist
from tests.jobs import needs, on_each_rank

pytestmark = needs("numba")


def njit(function):
    import numba

    import zmqdist.numba  # noqa: F401

    return numba.njit(nogil=True)(function)


def program(x):
    rank, size = dist.get_rank(), dist.get_world_size()
    total, most, first, inbox = x.copy(), x.copy(), x.copy(), np.zeros(2 * len(x))
    dist.all_reduce(total)
    dist.all_reduce(most, op=dist.ReduceOp.MAX)
    dist.broadcast(first, src=0)
    dist.barrier()
    dist.send(x, (rank + 1) % size, tag=4)
    sender = dist.recv(inbox[::2], tag=4)
    dist.send(x, sender)
    return rank, size, total, most, first, inbox, sender, dist.recv(x, 1 - rank)


@on_each_rank(2, timeout=100)
def test_compiled_code_gets_the_same_results_and_errors(rank, _):
    compiled, x = njit(program), np.arange(3.0) + rank
    np.testing.assert_equal(compiled(x.copy()), program(x.copy()))
    np.testing.assert_equal((compiled if rank else program)(x.copy()), program(x.copy()))
    references = sys.getrefcount(x)
    compiled(x)
    assert sys.getrefcount(x) == references
    with pytest.raises(dist.MismatchError, match=r"float64\[1\].*float64\[2\]"):
        compiled(np.ones(rank + 1))
    with pytest.raises(Exception, match="default group only"):
        njit(lambda: dist.send(np.ones(1), 0, 5))()
    dist.barrier()
    dist.destroy_process_group()
    with pytest.raises(ValueError, match="init_process_group"):
        compiled(x)
    dist.init_process_group()
