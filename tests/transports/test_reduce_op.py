"""Every transport reduces to the same bits, on every rank."""

import numpy as np
import pytest

import zmqdist as dist
from tests.collectives.array_cases import dtype_named
from tests.jobs import TRANSPORTS, on_ranks, options_for
from zmqdist import ReduceOp

ml_dtypes = pytest.importorskip("ml_dtypes")


def test_sums_that_depend_on_their_order_are_the_same_everywhere():
    def piece(rank, count):
        random = np.random.default_rng(rank)
        return (random.standard_normal(count) * 10.0 ** random.integers(-6, 6, count)).astype("f4")

    def rank():
        sums = []
        for transport in (None, *TRANSPORTS):
            group = dist.new_group(pg_options=options_for(transport))
            for count in counts:
                array = piece(dist.get_rank(), count)
                dist.all_reduce(array, group=group)
                sums.append(array.tobytes())
        return sums

    counts = (100, 50_000)
    forwards = [sum(piece(i, count) for i in range(5)).tobytes() for count in counts]
    backwards = [sum(piece(4 - i, count) for i in range(5)).tobytes() for count in counts]
    assert not set(forwards) & set(backwards)
    assert all(sums == forwards * 4 for sums in on_ranks(5, rank))


def test_half_precision_is_rounded_only_once():
    def rank():
        me, results = dist.get_rank(), set()
        for transport in TRANSPORTS:
            group = dist.new_group(pg_options=options_for(transport))
            brain = np.array([(256, 1, 1)[me]], dtype_named("bfloat16"))
            half = np.array([(2048, 1, 1)[me], (60000, 60000, -60000)[me]], "float16")
            average = np.array([60000], "float16")
            dist.all_reduce(brain, group=group)
            dist.all_reduce(half, group=group)
            dist.all_reduce(average, ReduceOp.AVG, group)
            results.add(tuple(map(float, (*brain, *half, *average))))
        return results

    assert on_ranks(3, rank) == [{(258, 2050, 60000, 60000)}] * 3


@pytest.mark.parametrize("name", ["float8_e5m2", "float8_e4m3fn", "int4"])
def test_a_dtype_without_loops_is_refused_by_name(name):
    group = dist.ProcessGroup(dist.HashStore(), 0, 1)
    with pytest.raises(TypeError, match=f"SUM has no meaning for {name}"):
        dist.all_reduce(np.ones(2, getattr(ml_dtypes, name)), group=group)
