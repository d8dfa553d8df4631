"""Unusual arrays, dtypes and numbers either work or get advice that is true."""

import math

import numpy as np
import pytest

import zmqdist as dist


@pytest.fixture(autouse=True)
def alone():
    dist.init_process_group(rank=0, world_size=1)
    yield
    dist.destroy_process_group()


class FirstVersionProducer:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def test_memory_from_dlpacks_first_version_is_only_an_input():
    """That version cannot say whether the memory may be written."""
    memory, output = FirstVersionProducer(np.arange(6.0)[::2]), np.zeros(3)
    with pytest.raises(ValueError, match="read-only"):
        dist.all_gather_single(memory, output)
    dist.all_gather_single(output, memory)
    assert output.tolist() == [0, 2, 4]


def test_a_dtype_with_a_shape_adds_axes_as_in_numpy():
    shared, expected = dist.shared_empty(5, "3f4"), np.zeros(5, "3f4")
    np.testing.assert_array_equal(shared, expected, strict=True)


def test_the_advice_for_a_negated_view_works():
    torch = pytest.importorskip("torch")
    negated = torch.tensor([1 + 2j]).conj().imag
    with pytest.raises(ValueError, match=r"negated view.*resolve_neg\(\)"):
        dist.all_reduce(negated)
    dist.all_reduce(copy := negated.resolve_neg())
    assert copy.tolist() == [-2]


def test_a_timeout_that_is_not_a_number_is_called_that():
    with pytest.raises(ValueError, match="timeout is NaN"):
        dist.barrier(timeout=math.nan)
