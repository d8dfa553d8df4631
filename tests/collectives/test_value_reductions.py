"""What a reduce op means for containers, and for the arrays inside them."""

import operator
from collections import Counter, OrderedDict, namedtuple

import numpy as np
import pytest

import zmqdist as dist
from tests.collectives.scenarios import assert_same
from tests.jobs import TRANSPORTS, needs, on_each_rank
from zmqdist import ReduceOp

Score = namedtuple("Score", "loss count")


@on_each_rank(3)
def test_containers_are_reduced_element_by_element(rank, size):
    assert dist.all_reduce_value((0.5 * rank, 10)) == (1.5, 30)
    assert dist.all_reduce_value([rank, -rank], ReduceOp.MAX) == [2, 0]
    keys = "ab" if rank else "ba"
    nested = OrderedDict((key, [Score(rank, {"n": ord(key)})]) for key in keys)
    average = dist.all_reduce_value(nested, ReduceOp.AVG)
    assert average == OrderedDict(b=[(1, {"n": 98})], a=[(1, {"n": 97})])
    assert type(average) is OrderedDict and type(average["a"][0]) is Score
    assert dist.all_reduce_value([rank], operator.add) == [0, 1, 2]
    words = Counter(["to", "be", "or", "not"][rank : rank + 2])
    assert dist.all_reduce_value(words) == Counter({"to": 1, "be": 2, "or": 2, "not": 1})
    assert dist.all_reduce_value(words, ReduceOp.MAX) == Counter(["to", "be", "or", "not"])
    assert dist.all_reduce_value({rank}, ReduceOp.BOR) == {0, 1, 2}
    with pytest.raises(TypeError, match="sets have no MIN or MAX"):
        dist.all_reduce_value({rank}, ReduceOp.MAX)


@on_each_rank(3)
def test_structures_that_differ_are_a_mismatch(rank, size):
    for usual, odd, words in [
        ((1, 2), (1, 2, 3), "value, ranks 0 and 1 passed 2 elements; rank 2 passed 3 elements"),
        ([(1,)], [1], r"value\[0\], ranks 0 and 1 passed a tuple; rank 2 passed a single value"),
        ({"a": 1}, {"a": 1, "b": 2}, r"rank 2 passed the extra keys \['b'\]"),
        ({"a": np.ones(3)}, {"a": np.ones((3, 1))}, r"\['a'\].*rank 2 passed float64\[3, 1\]"),
        (np.ones(3), np.ones(3, "f4"), r"rank 2 passed float32\[3\]"),
        (np.ones(3), 0, "rank 2 passed a single value"),
    ]:
        with pytest.raises(dist.MismatchError, match=words):
            dist.all_reduce_value(odd if rank == 2 else usual)


def _outcome(function, *arguments):
    try:
        return function(*arguments)
    except TypeError as error:
        return str(error)


@on_each_rank(3)
def test_an_array_inside_gets_the_bits_or_the_error_of_all_reduce(rank, size):
    numbers = np.random.default_rng(rank).uniform(100, 250, (5, 7))
    for dtype in ("?", "u1", ">i2", "f2", "f4", "c8", "m8[s]", "M8[s]", "S3", "i1,f4"):
        for op in list(ReduceOp)[: ReduceOp.PREMUL_SUM]:
            array = np.asfortranarray(numbers.astype("i8" if "[" in dtype else "f8").astype(dtype))
            result = _outcome(dist.all_reduce_value, [array], op)
            if error := _outcome(dist.all_reduce, array, op):
                assert result == error.replace(">i2", "int16")
            else:
                assert_same(result[0], array)
    assert dist.all_reduce_value(np.uint8(200), ReduceOp.AVG) == 200
    assert dist.all_reduce_value(np.float16(60000), ReduceOp.AVG) == 60000


@on_each_rank(3, TRANSPORTS)
def test_times_are_reduced_as_numpy_does(rank, size):
    counts = np.random.default_rng(0).integers(-(2**40), 2**40, (size, 3000))
    counts[[0, 1, 2], [5, 6, 7]] = np.iinfo("i8").min  # not a time
    for dtype, op, function in [
        *((d, ReduceOp.MIN, np.min) for d in ("M8[s]", ">m8[ms]")),
        *((d, ReduceOp.MAX, np.max) for d in ("M8[s]", ">m8[ms]")),
        ("m8[ns]", ReduceOp.SUM, np.sum),
    ]:
        times = counts.view(dtype.lstrip(">"))
        dist.all_reduce(own := times[rank].astype(dtype), op)
        assert_same(own, function(times, 0).astype(dtype))
    with pytest.raises(dist.MismatchError, match=r"rank 2 passed datetime64\[D\]"):
        dist.all_reduce(np.zeros(2, "M8[D]" if rank == 2 else "M8[s]"), ReduceOp.MAX)


@needs("pandas", "pyarrow")
@on_each_rank(2)
def test_pandas_objects_are_reduced_by_label(rank, size):
    import pandas as pd

    series = pd.Series([200, 10], ["a", "b"], "uint8", name="n")[:: -1 if rank else 1]
    pd.testing.assert_series_equal(
        dist.all_reduce_value(series), pd.Series([144, 20], ["a", "b"], "uint8", name="n")
    )
    table = pd.DataFrame({"x": [rank, 5.0], "day": pd.to_datetime(["2020", f"202{rank}"])})
    table["big"] = pd.array([2**60 + rank, 1 if rank else None], "Int64")
    table["zoned"] = table["day"].dt.tz_localize("Asia/Tokyo")
    highest = dist.all_reduce_value(table, ReduceOp.MAX)
    expected = dist.broadcast_value(table, 1)
    expected.loc[1, "big"] = pd.NA
    pd.testing.assert_frame_equal(highest, expected, check_exact=True)
    with pytest.raises(TypeError, match="MAX has no meaning for category"):
        dist.all_reduce_value(series.astype("category"), ReduceOp.MAX)
    with pytest.raises(TypeError, match="AVG has no meaning for uint8"):
        dist.all_reduce_value(series, ReduceOp.AVG)
    with pytest.raises(dist.MismatchError, match=r"rank 1 passed the extra labels \[1\]"):
        dist.all_reduce_value(pd.Series([1.0], [rank]))


@needs("pyarrow")
@on_each_rank(2)
def test_an_immutable_array_is_read_but_never_written(rank, size):
    import pyarrow

    array, gathered = pyarrow.array([1.0, 2.0]), np.empty(4)
    with pytest.raises(ValueError, match="read-only"):
        dist.all_reduce(array)
    dist.all_gather_single(gathered, array)
    assert gathered.tolist() == array.to_pylist() * 2 == [1, 2, 1, 2]


@pytest.mark.slow
@needs("jax")
@on_each_rank(2)
def test_jax_arrays_are_reduced_as_values_and_refused_as_outputs(rank, size):
    import jax.numpy as jnp

    for dtype in (jnp.float32, jnp.bfloat16):
        array = jnp.arange(3, dtype=dtype)
        with pytest.raises((TypeError, ValueError), match=r"pass a copy from np.array\(\)"):
            dist.all_reduce(array)
        (total,) = dist.all_reduce_value([array])
        assert type(total) is type(array) and total.dtype == dtype and total.tolist() == [0, 2, 4]
