import pickle
import subprocess
import sys
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from zmqdist.serialization.definitions import PEER, STRANGER
from zmqdist.serialization.pickling import Packer, pack, unpack

GRID = np.arange(12_000).reshape(100, 120)


def travel(value, receiver=STRANGER):
    stream, buffers = pack(value, receiver)
    return unpack(stream, [np.array(buffer) for buffer in buffers])


def packed_bytes(value):
    stream, buffers = pack(value, STRANGER)
    return len(stream), sum(map(len, buffers))


@given(
    arrays.arrays(
        arrays.scalar_dtypes() | arrays.array_dtypes() | arrays.unicode_string_dtypes(),
        arrays.array_shapes(min_dims=0, min_side=0),
    ),
    st.sampled_from([np.asarray, np.transpose, np.flip]),
    st.sampled_from([1, 700]),
)
def test_any_array_comes_back_equal_aligned_and_writable(array, view, repeats):
    array = np.asarray(view(array if repeats == 1 else array.repeat(repeats)), array.dtype)
    array.flags.writeable = False
    result = travel(array)
    assert (result.dtype, result.shape) == (array.dtype, array.shape)
    assert result.tobytes() == array.tobytes()
    assert result.flags.writeable and result.flags.aligned


@pytest.mark.parametrize("array", [GRID, GRID.T, GRID[10:30]])
def test_a_large_contiguous_array_is_never_copied(array):
    stream, (buffer,) = pack({"nested": [array]}, STRANGER)
    assert len(stream) < 300 and np.shares_memory(buffer, array)
    received = np.array(buffer)
    result = unpack(stream, [received])["nested"][0]
    assert np.shares_memory(result, received) and result.strides == array.strides
    np.testing.assert_array_equal(result, array)


def test_a_view_sends_only_its_own_elements():
    assert packed_bytes(GRID[::2, ::3])[1] == 50 * 40 * 8


def test_an_array_that_appears_twice_travels_once():
    first, second = travel([GRID, GRID])
    assert first is second and packed_bytes([GRID, GRID])[1] == GRID.nbytes


def test_object_arrays_and_subclasses_keep_their_nature():
    masked, objects = travel([np.ma.masked_less(GRID, 2), np.array([{"a": 1}, None])])
    assert masked.sum() == GRID.sum() - 1 and masked.mask.sum() == 2
    assert objects.tolist() == [{"a": 1}, None]


def test_a_class_of_the_main_script_travels_by_name_only_within_one_program(monkeypatch):
    point = type("Point", (), {"__module__": "__main__", "marker": "in the body"})
    monkeypatch.setattr(sys.modules["__main__"], "Point", point, raising=False)
    assert b"in the body" not in pack(point(), PEER)[0]
    assert b"in the body" in pack(point(), STRANGER)[0]
    assert type(travel(point(), PEER)) is point


def test_tensors_keep_their_values_and_their_nature():
    torch = pytest.importorskip("torch")
    grid = torch.arange(12_000.0).reshape(100, 120)
    parameter = torch.nn.Parameter(grid.clone())
    parameter.note = "kept"
    for tensor in (
        *(grid, grid.T, grid[3, 4], grid[:0], grid[1, :3], grid[:1].expand(50, -1)),
        *(grid.bfloat16(), grid > 7, (grid * 1j).conj(), parameter, parameter * 2),
    ):
        result = travel(tensor)
        assert type(result) is type(tensor) and result.requires_grad == tensor.requires_grad
        torch.testing.assert_close(result, tensor, rtol=0, atol=0)
    assert travel(parameter).note == "kept"
    assert torch.equal(travel(grid.to_sparse()).to_dense(), grid)


def test_a_slice_of_a_tensor_leaves_its_storage_behind():
    torch = pytest.importorskip("torch")
    stream, apart = packed_bytes(torch.zeros(1_000_000)[:2000])
    assert stream < 500 and apart == 8000


def test_a_model_keeps_its_tied_weights():
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Linear(40, 40), torch.nn.Linear(40, 40))
    model[1].weight = model[0].weight
    result = travel(model)
    assert result[0].weight is result[1].weight
    assert torch.equal(result(torch.ones(40)), model(torch.ones(40)))


def test_a_packer_keeps_nothing_of_a_large_object():
    packer = Packer()
    fresh = sys.getsizeof(packer)
    packer.pack([str(n) for n in range(50_000)])
    packer.reset()
    assert sys.getsizeof(packer) < fresh + 10_000


def test_a_kept_exception_does_not_crash_the_garbage_collector():
    program = """if True:
        import gc, numpy
        from zmqdist.serialization.pickling import pack
        for _ in range(20):
            cycle = [pack(numpy.ones(1000), None)]
            cycle.append(cycle)
            del cycle
            gc.collect()
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_function_from_another_python_is_refused(monkeypatch):
    stream, _ = pack(lambda: 1, STRANGER)
    monkeypatch.setattr(sys.implementation, "cache_tag", "cpython-39")
    with pytest.raises(pickle.UnpicklingError, match="cannot run on cpython-39"):
        unpack(stream)


@pytest.mark.parametrize("side", [3, 40])
def test_a_tensor_behaves_as_one_from_pickle(side):
    torch = pytest.importorskip("torch")
    images = torch.arange(8.0 * 3 * side * side).reshape(8, 3, side, side)
    for tensor in (
        images.contiguous(memory_format=torch.channels_last),
        images[:, :1].contiguous(memory_format=torch.channels_last),
        images.permute(2, 0, 3, 1).bfloat16(),
        images[:0],
        images[0, 0, 0, 1],
    ):
        with torch.device("meta"):
            result, expected = travel(tensor), pickle.loads(pickle.dumps(tensor))
        assert (result.stride(), result.device) == (expected.stride(), expected.device)
        assert torch.equal(result, tensor)
        first = result.as_strided([result.numel()], [1]).clone()
        assert torch.equal(result.resize_(2 * len(first))[: len(first)], first)
    sliced = images.contiguous(memory_format=torch.channels_last)[:, :, ::2]
    assert travel(sliced).is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(travel(sliced), sliced)


def test_a_large_tensor_uses_the_memory_that_it_arrived_in_and_lets_go_of_it():
    torch = pytest.importorskip("torch")
    stream, (buffer,) = pack(torch.ones(2**16), STRANGER)
    memory = np.array(buffer)
    tensor, address, watcher = unpack(stream, [memory]), memory.ctypes.data, weakref.ref(memory)
    del memory
    assert (tensor.data_ptr(), tensor.sum()) == (address, 2**16)
    del tensor
    assert watcher() is None
