"""CPU torch tensors take part without a copy, and the rest are refused."""

import importlib.util
import tempfile
import warnings

import numpy as np
import pytest

import zmqdist as dist
from tests.collectives.array_cases import OPERATIONS, Case, ops_for
from tests.jobs import on_each_rank, on_new_ranks, on_ranks, options_for
from zmqdist.base.arrays import as_array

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
        return used - {"cma"}  # which the kernel may forbid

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
    with pytest.raises(error, match=message):  # the engine reads tensors through DLPack first
        dist.all_reduce(make(), group=dist.ProcessGroup(dist.HashStore(), 0, 1))


def test_a_tensor_may_lose_its_memory_while_work_on_it_is_pending():
    def rank():
        me, count = dist.get_rank(), 2**22  # so large that freeing it unmaps it
        side, sums = dist.new_group(), []
        for change in (
            lambda x: setattr(x, "data", torch.zeros(1)),
            lambda x: x.resize_(2 * count),
            lambda x: x.untyped_storage().resize_(0),
            lambda x: x.set_(),
        ):
            total, inbox, outbox = torch.ones(count), torch.zeros(count), torch.ones(count)
            if me == 1:
                dist.barrier(side)
            works = [dist.all_reduce(total, async_op=True), dist.irecv(inbox, 1 - me)]
            works.append(dist.isend(outbox, 1 - me))
            if me == 0:
                for tensor in (total, inbox, outbox):
                    change(tensor)
                dist.barrier(side)
            assert all(work.wait() for work in works)
            if me == 1:
                sums.append((total.sum().item() / count, inbox.sum().item() / count))
                total.untyped_storage().resize_(0)  # as FSDP does, so it must stay resizable
        return sums

    assert on_ranks(2, rank) == [[], [(2, 1)] * 4]


@pytest.mark.slow
def test_a_storage_whose_layout_is_not_recognized_cannot_be_resized_under_pending_work():
    def rank():
        usual = torch.UntypedStorage
        torch.UntypedStorage = lambda size: torch.from_numpy(np.zeros(size)).untyped_storage()
        work = dist.irecv(inbox := torch.zeros(3, dtype=torch.bfloat16), 0)
        torch.UntypedStorage = usual
        with pytest.raises(RuntimeError, match="not resizable"):
            inbox.untyped_storage().resize_(0)
        dist.wait_all([work, dist.isend(torch.ones(3, dtype=torch.bfloat16), 0)])
        return inbox.tolist()

    assert on_new_ranks(1, rank) == [[1, 1, 1]]


def test_autograd_is_told_of_the_same_outputs_as_by_gloo(monkeypatch):
    def versions(api):
        first, changed = api.get_rank() == 0, {}
        for name, call in {
            "all_reduce": lambda x, y: api.all_reduce(x),
            "broadcast": lambda x, y: api.broadcast(x, 0),
            "reduce": lambda x, y: api.reduce(x, 0),
            "all_gather": lambda x, y: api.all_gather([x, y], torch.ones(2)),
            "all_gather_single": lambda x, y: api.all_gather_single(x, torch.ones(1)),
            "gather": lambda x, y: api.gather(torch.ones(2), [x, y] if first else None),
            "scatter": lambda x, y: api.scatter(x, [y, y] if first else None),
            "reduce_scatter": lambda x, y: api.reduce_scatter(x, [y, y]),
            "reduce_scatter_single": lambda x, y: api.reduce_scatter_single(x, torch.ones(4)),
            "all_to_all_single": lambda x, y: api.all_to_all_single(x, y),
        }.items():
            call(x := torch.ones(2), y := torch.ones(2))
            changed[name] = (x._version > 0, y._version > 0)
        return changed

    def rank():
        torch.distributed.init_process_group("gloo")
        assert versions(dist) == versions(torch.distributed)
        torch.distributed.destroy_process_group()

        weight, saved = torch.ones(2, requires_grad=True), torch.ones(2)
        loss = (weight * saved).sum()
        dist.all_gather([saved, torch.ones(2)], torch.zeros(2))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        with torch.inference_mode():  # whose tensors have no version
            dist.all_gather_single(torch.ones(2), torch.ones(1))

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    on_ranks(2, rank)


@on_each_rank(2)
def test_a_tensor_in_a_file_that_both_ranks_map_is_refused_as_an_output(rank, size):
    with tempfile.NamedTemporaryFile() as file:
        file.truncate(4096)
        name = dist.broadcast_value(file.name)
        tensors = torch.from_file(name, True, 8), torch.from_numpy(np.memmap(name, "f4", "r+"))[:8]
        dist.barrier()
    for tensor in tensors:
        with pytest.raises(dist.MismatchError, match="the same shared memory"):
            dist.all_reduce(tensor)
        dist.all_reduce(tensor[4 * rank : 4 * rank + 4])


@on_each_rank(2)
def test_a_trace_refuses_a_call_that_it_would_leave_out(rank, size):
    def doubled(tensor):
        dist.all_reduce(tensor := tensor + 1)
        return tensor

    with warnings.catch_warnings(), pytest.raises(RuntimeError, match="cannot record all_reduce"):
        warnings.simplefilter("ignore")
        torch.jit.trace(doubled, torch.ones(1))
    assert doubled(torch.ones(1)) == 4
