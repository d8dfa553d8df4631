"""CPU torch tensors take part without a copy, and the rest are refused."""

import importlib.util
import warnings

import numpy as np
import pytest

import zmqdist as dist
from tests.collectives.array_cases import OPERATIONS, Case, ops_for
from tests.jobs import on_ranks, options_for
from zmqdist.tensors import as_array

torch = pytest.importorskip("torch")


def as_tensor(array):
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def every_operation(group):
    dtypes = ["bool", "uint8", "int16", "int64", "float16", "float32", "complex64"]
    dtypes += ["bfloat16"] * bool(importlib.util.find_spec("ml_dtypes"))
    for seed, operation in enumerate(OPERATIONS):
        for dtype in dtypes:
            op = ops_for(dtype)[seed % len(ops_for(dtype))]
            Case(operation, (700, 3), dtype, op, root=seed, wrap=as_tensor).check(group)
        for layouts in (("transposed", "stepped"), ("stepped", "fortran")):
            Case(operation, (5, 3), layouts=layouts, uneven=True, wrap=as_tensor).check(group)
        for shape in ((), (0, 5)):
            Case(operation, shape, async_op=True, wrap=as_tensor).check(group)


def parameters_and_unusual_tensors(group):
    me = dist.get_rank()
    weight = torch.nn.Parameter(torch.arange(4.0) + me)
    address = weight.data_ptr()
    dist.all_reduce(weight, torch.distributed.ReduceOp.AVG, group)
    assert weight.tolist() == [0.5, 1.5, 2.5, 3.5]
    assert weight.requires_grad and weight.is_leaf and weight.data_ptr() == address
    weight.untyped_storage().resize_(0)  # fails for good once numpy() has been called

    brain = torch.tensor([256, 1.5, -3], dtype=torch.bfloat16)
    dist.all_reduce(brain, group=group)
    assert brain.tolist() == [512, 3, -6]

    mixed = torch.arange(3.0) if me else np.arange(3, dtype="float32")
    dist.all_reduce(mixed, group=group)
    assert mixed.tolist() == [0, 2, 4]

    gathered = torch.zeros(4, dtype=torch.complex64)
    dist.all_gather_single(gathered, torch.tensor([me + 1j]).expand(2).conj(), group)
    assert gathered.tolist() == [-1j, -1j, 1 - 1j, 1 - 1j]

    tiny = (torch.arange(3.0) + me).to(torch.float8_e4m3fn)
    dist.broadcast(tiny, 1, group)
    assert tiny.float().tolist() == [1, 2, 3]
    with pytest.raises(TypeError, match="SUM has no meaning for .*float8_e4m3fn"):
        dist.all_reduce(tiny, group=group)
    with pytest.raises(dist.MismatchError, match=r"rank 1 passed bfloat16\[3\]"):
        dist.broadcast(brain if me else brain.half(), 0, group)
    with pytest.raises(ValueError, match="all_reduce: tensor is on the device meta.*CPU only"):
        dist.all_reduce(torch.zeros(2, device="meta"), group=group)

    work = dist.all_reduce(brain, group=group, async_op=True)
    work.wait()
    assert work.result()[0] is brain


def test_tensors_equal_numpy_on_every_transport():
    def rank():
        used = set()
        for transport in ("zmq", "segment"):
            group = dist.new_group(pg_options=options_for(transport))
            every_operation(group)
            parameters_and_unusual_tensors(group)
            used |= {name for name, row in dist.transport_stats(group).items() if row["bytes"]}
        return used

    assert on_ranks(2, rank) == [{"zmq", "mailbox", "segment"}] * 2


def test_a_view_shares_the_tensors_memory_and_keeps_it_alive():
    tensor = torch.arange(12.0).reshape(3, 4)
    view = as_array(tensor.T[1::2], "it", writable=True)
    view[1, 2] = -1
    assert tensor[2, 3] == -1
    del tensor
    torch.full((3, 4), 7.0)
    assert view.tolist() == [[1, 5, 9], [3, 7, -1]]


def freed(start):
    tensor = torch.arange(8.0)
    part = tensor[start:]
    tensor.untyped_storage().resize_(0)
    return part


def nested():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: torch.ones(2, device="meta"), ValueError, "CPU only"),
        (lambda: torch.eye(2).to_sparse(), TypeError, "not a dense tensor"),
        (nested, TypeError, "not a dense tensor"),
        (lambda: torch.ones(1).expand(3), ValueError, "share memory"),
        (lambda: torch.arange(5.0).unfold(0, 3, 1), ValueError, "share memory"),
        (lambda: torch.tensor([1j]).conj(), ValueError, "resolve_conj"),
        (lambda: freed(0), TypeError, "no memory of its own"),
        (lambda: freed(4), TypeError, "no memory of its own"),
    ],
)
def test_a_tensor_that_cannot_hold_a_result_is_refused(make, error, message):
    with pytest.raises(error, match=message):
        as_array(make(), "it", writable=True)
