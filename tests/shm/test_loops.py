"""The copy and half-precision loops, at both vector levels."""

import numpy as np
import pytest

import shm
from shm._core import choose_vectors
from zmqdist.transports.reduce_op import ReduceOp, combine

SUM, AVG, PRODUCT, MIN, MAX = range(5)


@pytest.fixture(autouse=True, params=["portable", "avx2"])
def level(request):
    before = shm.vector_level()
    choose_vectors(request.param == "portable")
    if shm.vector_level() != request.param:
        pytest.skip(f"this processor has no {request.param}")
    yield
    choose_vectors(before == "portable")


@pytest.mark.parametrize("streaming", [False, True])
def test_a_copy_is_exact_at_every_alignment(streaming):
    source = np.random.default_rng(0).integers(1, 256, 5000, np.uint8)
    for size in (0, 1, 1023, 1024, 1025, 1151, 1152, 4097):
        for start in range(65):
            target, part = np.zeros(5000, np.uint8), source[start % 7 :][:size]
            shm.copy(target[start : start + size], part, streaming)
            assert target.tobytes() == bytes(start) + part.tobytes() + bytes(5000 - start - size)


def test_a_copy_that_would_go_wrong_is_refused():
    array = np.zeros(4096, np.uint8)
    with pytest.raises(ValueError, match="cannot copy 3 bytes into 4096"):
        shm.copy(array, b"abc")
    with pytest.raises(ValueError, match="overlap"):
        shm.copy(array[1:], array[:-1])


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_every_half_precision_value_is_widened_exactly_and_rounded_to_nearest_even(name):
    dtype = np.dtype(pytest.importorskip("ml_dtypes").bfloat16 if name == "bfloat16" else name)
    bits = np.arange(2**16 + 5).astype(np.uint16)  # five more, for the loops' tails
    every, random = bits.view(dtype), np.random.default_rng(0)
    # The mean of two neighbours is a tie; products reach everything between, and both ends.
    pairs = [(SUM, np.full_like(every, -0.0)), (AVG, (bits + 1).view(dtype))]
    for op in (SUM, MIN, MAX, *[PRODUCT] * 12):
        pairs.append((op, random.permutation(bits).view(dtype)))
    functions = {SUM: np.add, AVG: np.add, PRODUCT: np.multiply, MIN: np.minimum, MAX: np.maximum}

    for op, other in pairs:
        result = combine(ReduceOp(op), dtype, [every.view(np.uint8), other.view(np.uint8)]).view(
            dtype
        )
        with np.errstate(all="ignore"):
            exact = functions[op](every.astype("f4"), other.astype("f4"))
            expected = (exact / 2 if op == AVG else exact).astype(dtype)
            numbers = ~np.isnan(exact)
            assert np.array_equal(np.isnan(result), ~numbers)
        if op in (MIN, MAX):
            numbers &= exact != 0  # either zero will do
        assert np.array_equal(result.view("u2")[numbers], expected.view("u2")[numbers])
