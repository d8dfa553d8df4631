"""What the array collectives accept, and how they refuse the rest before anything is sent."""

import array as stdlib_array
import ctypes
import itertools
import re

import numpy as np
import pytest

import zmqdist as dist
from tests.jobs import TRANSPORTS, on_each_rank, on_ranks
from zmqdist import ReduceOp
from zmqdist.process_group.options import Options, resolve_options


def new(*shape, dtype="float32"):
    return np.arange(np.prod(shape)).astype(dtype).reshape(shape)


def frozen(*shape):
    array = new(*shape)
    array.flags.writeable = False
    return array


def repeating():
    return np.lib.stride_tricks.as_strided(new(4), (3, 4), (0, 4))


# As made by rank 0 of 2.
WRONG_TYPES = {
    "all_reduce: tensor must be a numpy array or a CPU tensor, not list": (
        lambda: dist.all_reduce([1.0])
    ),
    "not NoneType": lambda: dist.broadcast(None, 0),
    "not float": lambda: dist.all_reduce(1.0),
    "output must be a numpy array": lambda: dist.all_to_all_single([new(1)] * 2, [new(1)] * 2),
    "dtype object, which holds Python objects": lambda: dist.broadcast(new(2, dtype=object), 0),
    "holds Python objects; send those": lambda: dist.broadcast(np.zeros(2, "i4,O"), 0),
    "masked array": lambda: dist.all_reduce(np.ma.masked_less(new(4), 2)),
    "AVG has no meaning for int32": lambda: dist.all_reduce(new(2, dtype="i4"), ReduceOp.AVG),
    "BXOR has no meaning for float32": lambda: dist.reduce(new(2), 0, ReduceOp.BXOR),
    "MAX has no meaning for complex64": lambda: dist.all_reduce(new(2, dtype="c8"), ReduceOp.MAX),
    "SUM has no meaning for datetime64[s]": lambda: dist.all_reduce(new(2, dtype="M8[s]")),
    "SUM has no meaning for [('f0'": lambda: dist.all_reduce(np.zeros(2, "i4,f4")),
    "op must be a ReduceOp, not None": lambda: dist.all_reduce(new(2), None),
    "op must be a ReduceOp, not True": lambda: dist.all_reduce(new(2), True),
    "op must be a ReduceOp, not <ProcessGroup": lambda: dist.all_reduce(new(2), dist.group.WORLD),
    "src must be an int, not 0.0": lambda: dist.broadcast(new(2), 0.0),
    "group_dst must be an int, not '0'": lambda: dist.reduce(new(2), group_dst="0"),
    "tensor_list must be a list": lambda: dist.all_gather(5, new(2)),
    "gather_list must be a list": lambda: dist.gather(new(2), {}),
    "scatter_list must be a list": lambda: dist.scatter(new(2), 5),
    "input_split_sizes must be a list of ints": lambda: dist.all_to_all_single(
        new(2), new(2), None, [1.0, 1.0]
    ),
    "output_split_sizes must be a list of ints": lambda: dist.all_to_all_single(new(2), new(2), 1),
    "group must be a zmqdist ProcessGroup, or one of torch's": lambda: dist.barrier([0, 1]),
}
WRONG_VALUES = {
    "all_reduce: tensor is read-only": lambda: dist.all_reduce(frozen(2)),
    "broadcast: tensor is read-only": lambda: dist.broadcast(b"bytes", 1),
    "tensor_list[1] is read-only": lambda: dist.all_gather([new(2), frozen(2)], new(2)),
    "tensor is read-only": lambda: dist.all_reduce(frozen(2), async_op=True),
    "elements that share memory": lambda: dist.all_reduce(repeating()),
    "op must be one of SUM, AVG": lambda: dist.all_reduce(new(2), "median"),
    "9 is not a valid ReduceOp": lambda: dist.all_reduce(new(2), 9),
    "give either src or group_src": lambda: dist.broadcast(new(2)),
    "not both": lambda: dist.broadcast(new(2), 0, group_src=0),
    "src=2 is not in the group": lambda: dist.broadcast(new(2), 2),
    "dst=-1 is not in the group": lambda: dist.reduce(new(2), -1),
    f"src={2**70} is not in the group": lambda: dist.scatter(new(2), src=2**70),
    "group_src=-1 is not a rank": lambda: dist.broadcast(new(2), group_src=-1),
    "tensor_list has 3 entries for 2 ranks": lambda: dist.all_gather([*new(3, 2)], new(2)),
    "tensor_list[0] is float32[3]": lambda: dist.all_gather([*new(2, 3)], new(2)),
    "is float32, but the call's other arrays are int32": lambda: dist.all_gather(
        [*new(2, 2)], new(2, dtype="i4")
    ),
    "must be 2 times that of float32[2]": lambda: dist.all_gather_single(new(5), new(2)),
    "input is float32[5]": lambda: dist.reduce_scatter_single(new(2), new(5)),
    "output is float32[3]": lambda: dist.reduce_scatter(new(3), [*new(2, 2)]),
    "rank 0 must pass gather_list": lambda: dist.gather(new(2)),
    "rank 0 must pass scatter_list": lambda: dist.scatter(new(2)),
    "gather_list is for rank 1 alone": lambda: dist.gather(new(2), [*new(2, 2)], 1),
    "scatter_list is for rank 1 alone": lambda: dist.scatter(new(2), 0, 1),
    "do not divide among 2 ranks": lambda: dist.all_to_all_single(new(3, 2), new(3, 2)),
    "has no rows to split": lambda: dist.all_to_all_single(np.zeros(()), np.zeros(())),
    "add up to 4, not [1, 2]": lambda: dist.all_to_all_single(new(4), new(4), [1, 2]),
    "not [5, -1]": lambda: dist.all_to_all_single(new(4), new(4), None, [5, -1]),
    "must not be negative": lambda: dist.barrier(timeout=-1),
}


def test_wrong_arguments_are_refused_by_name_and_the_other_rank_never_notices():
    def rank():
        if dist.get_rank() == 0:
            for error, calls in ((TypeError, WRONG_TYPES), (ValueError, WRONG_VALUES)):
                for message, call in calls.items():
                    with pytest.raises(error, match=re.escape(message)):
                        call()
        array = new(3)
        dist.all_reduce(array)
        return array.tolist(), dist.transport_stats()["mailbox"]["calls"]

    assert on_ranks(2, rank) == [([0, 2, 4], 1)] * 2


class OnlyDLPack:
    def __init__(self, array, device=(1, 0)):
        self._array, self._device = array, device

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._device


def test_buffers_subclasses_and_dlpack_are_used_in_place(tmp_path):
    def rank():
        me = dist.get_rank()
        mapped = np.memmap(tmp_path / str(me), "int32", "w+", shape=3)
        mapped[:] = [1, 2, 3]
        stepped = bytearray([1, 9, 2, 9, 3])
        for value in (
            bytearray([1, 2, 3]),
            stdlib_array.array("d", [1, 2, 3]),
            (ctypes.c_int16 * 3)(1, 2, 3),
            memoryview(stepped)[::2],
            mapped,
        ):
            dist.all_reduce(value)
            assert list(value) == [2, 4, 6], value
        assert list(stepped) == [2, 9, 4, 9, 6]

        text = bytearray(5) if me else b"hello"
        dist.broadcast(text, 0)
        assert text == b"hello"

        exported, gathered = new(3) + me, new(6)
        dist.all_gather_single(gathered, OnlyDLPack(exported))
        if np.from_dlpack(exported).flags.writeable:  # older numpy imports only for reading
            dist.all_reduce(OnlyDLPack(exported))
            assert exported.tolist() == [1, 3, 5]
        with pytest.raises(ValueError, match="CPU only"):
            dist.all_reduce(OnlyDLPack(exported, device=(2, 0)))
        return gathered.tolist()

    assert on_ranks(2, rank) == [[0, 1, 2, 1, 2, 3]] * 2


def test_other_spellings_of_the_same_call_agree_with_the_usual_one():
    def rank():
        me = dist.get_rank()
        for op in ("max", " MAX ", 4):
            for array in (new(3) + me, (new(6) / 2 + me)[::2]):
                dist.all_reduce(array, op if me else ReduceOp.MAX)
                assert array.tolist() == [1, 2, 3]

        array = new(2) + me
        dist.broadcast(array, **({"group_src": np.int8(1)} if me else {"src": np.int64(1)}))
        assert array.tolist() == [1, 2]

        outputs = tuple(new(2, 2))
        dist.gather(frozen(2), [] if me else outputs)
        assert me or np.array(outputs).tolist() == [[0, 1], [0, 1]]

        output = new(4)
        dist.all_to_all_single(output, new(4) + 10 * me, *[np.array([2, 2]), []] * me)
        assert output.tolist() == [[0, 1, 10, 11], [2, 3, 12, 13]][me]

        dist.all_to_all_single(output, new(2, 2) + 10 * me)
        assert output.tolist() == [[0, 1, 10, 11], [2, 3, 12, 13]][me]

        dtype = np.dtype([("mask", "i2"), ("value", "f8")])
        records = np.zeros(2, dtype)
        dist.all_gather_single(records, np.rec.array([(me, me + 0.5)], dtype))
        return records.tolist()

    assert on_ranks(2, rank) == [[(0, 0.5), (1, 1.5)]] * 2


def test_a_collective_before_init_says_what_to_call():
    with pytest.raises(ValueError, match=r"call init_process_group\(\)"):
        dist.all_reduce(new(2))


def test_explicit_settings_win_over_options_which_win_over_the_environment(monkeypatch):
    monkeypatch.setenv("ZMQDIST_SHM_THRESHOLD", "1k")
    given = Options(timeout=5, shm_threshold="2k")
    assert resolve_options(None, None).threshold == 1024
    assert (resolve_options(given, None).threshold, resolve_options(given, None).seconds) == (
        2048,
        5,
    )
    assert (resolve_options(given, 7, 0).threshold, resolve_options(given, 7, 0).seconds) == (0, 7)
    assert (given.shm_threshold, given.seconds) == ("2k", 5)
    with pytest.raises(TypeError, match="pg_options must be"):
        resolve_options({"timeout": 5}, None)


@on_each_rank(3, TRANSPORTS)
def test_a_premultiplied_sum_scales_each_ranks_input_and_leaves_it_unchanged(rank, size):
    for dtype, length in itertools.product(("f2", "f4", "f8", "c8"), (3, 30_000)):
        values, op = (np.arange(length) % 16).astype(dtype), dist.ReduceOp.PREMUL_SUM(0.5 * rank)
        total, at_root, part = values.copy(), values.copy(), np.empty(length // 3, dtype)
        dist.all_reduce(total[::-1], op)
        dist.reduce(at_root, 1, op)
        dist.reduce_scatter_single(part, values, op)
        assert np.array_equal(values, np.arange(length) % 16)
        assert np.array_equal(total, 1.5 * values)
        assert np.array_equal(at_root, total if rank == 1 else values)
        assert np.array_equal(part, total.reshape(3, -1)[rank])
    with pytest.raises(ValueError, match="needs a factor"):
        dist.all_reduce(np.ones(1), dist.ReduceOp.PREMUL_SUM)
    with pytest.raises(TypeError, match="no meaning for int64"):
        dist.all_reduce(np.ones(1, int), dist.ReduceOp.PREMUL_SUM(2))
