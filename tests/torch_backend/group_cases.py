"""A group's own methods, and torch's tools that watch collectives, behave as they do on gloo.

test_operations.py runs these on its ranks, which saves importing torch in three more processes.
"""

import os
import pickle
import threading
import time
import warnings
from datetime import timedelta

import pytest

import zmqdist
from tests.torch_backend.test_operations import collectives, same, values

torch = pytest.importorskip("torch")
dist, c10d = torch.distributed, torch._C._distributed_c10d
Op, CPU = dist.ReduceOp, torch.device("cpu")
LONG, BRIEF = timedelta(seconds=30), timedelta(seconds=0.2)
SIZE = 3
IS_2_13 = torch.__version__.startswith("2.13.")


def options(kind, **fields):
    made = getattr(c10d, f"{kind}Options")()
    for name, value in fields.items():
        setattr(made, name, value)
    return made


def every_form(group):
    """Calls each of torch's overloads, and returns the results."""
    rank, results = group.rank(), []

    def keep(result, work):
        work.wait()
        results.append(result)

    def own():
        return values(rank, 3)

    def blanks(width=3):
        return [torch.zeros(width) for _ in range(SIZE)]

    keep(x := own(), group.allreduce(x))
    keep(x := own(), group.allreduce([x]))
    keep(x := own(), group.allreduce([x], Op.PRODUCT))
    keep(x := own(), group.allreduce([x], op=Op.MAX))
    keep(x := own(), group.allreduce(tensor=x, op=Op.MIN, timeout=LONG))
    keep(x := own(), group.allreduce([x], opts=options("Allreduce", reduceOp=Op.MAX)))
    keep(x := own(), group.allreduce(tensors=[x], opts=options("Allreduce", reduceOp=Op.AVG)))
    keep(xs := [own(), own()], group.allreduce_coalesced(xs))
    keep(x := own(), group.broadcast(x, 2))
    keep(x := own(), group.broadcast(x, root=1))
    keep(x := own(), group.broadcast([x]))
    x = own()
    keep(x if rank == 1 else None, group.reduce(x, 1))
    x = own()
    keep(x if rank == 2 else None, group.reduce(x, root=2, op=Op.PRODUCT))
    keep(out := blanks(), group.allgather(out, own()))
    keep(out := blanks(), group.allgather([out], [own()]))
    keep(out := [[x] for x in blanks()], group.allgather_coalesced(out, [own()]))
    keep(out := blanks() if rank == 1 else [], group.gather(out, own(), 1))
    pieces = [values(10 * rank + n, 3) for n in range(SIZE)]
    keep(x := own(), group.scatter(x, pieces if rank == 2 else [], root=2))
    keep(x := own(), group.reduce_scatter(x, pieces, op=Op.MAX))
    for name in ("all_gather_single", "_allgather_base"):
        keep(x := torch.zeros(9), getattr(group, name)(x, own()))
    for name in ("all_gather_single_coalesced", "allgather_into_tensor_coalesced"):
        keep(x := torch.zeros(9), getattr(group, name)([x], [own()]))
    for name in ("reduce_scatter_single", "_reduce_scatter_base"):
        keep(x := own(), getattr(group, name)(x, torch.cat(pieces)))
    for name in ("reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced"):
        keep(x := own(), getattr(group, name)([x], [torch.cat(pieces)]))
    for name in ("all_to_all_single", "alltoall_base"):
        keep(x := own(), getattr(group, name)(x, own(), [], [], timeout=LONG))
    if not IS_2_13:
        with pytest.raises(RuntimeError, match=f"{group.name()} does not support gather_single"):
            dist.gather_single(own(), torch.zeros(9) if rank == 1 else None, 1, group)
    sending = group.send([own()], dstRank=(rank + 1) % SIZE, tag=4)
    keep(x := own(), group.recv([x], srcRank=(rank - 1) % SIZE, tag=4))
    keep(None, sending)
    keep(None, group.barrier())
    keep(None, group.barrier(timeout=LONG))
    group.monitored_barrier(LONG, wait_all_ranks=True)
    return results


def bad_arguments_are_refused(group):
    for call in (
        lambda: group.reduce(torch.ones(1), "first"),
        lambda: group.allreduce([torch.ones(1)], operation=Op.MAX),
    ):
        with pytest.raises(TypeError, match="incompatible function arguments"):
            call()
    with pytest.raises(ValueError, match="one tensor for each rank, not 2"):
        group.allreduce([torch.ones(1), torch.ones(1)])
    with pytest.raises(ValueError, match="=3 is not a rank of a group of 3"):
        group.broadcast(torch.ones(1), root=3)
    with pytest.raises(TypeError, match="PREMUL_SUM has no meaning for int64"):
        dist.all_reduce(torch.arange(1), Op.PREMUL_SUM(2.0), group)
    for ranks in ([], [0, 0], [0, 3]):
        with pytest.raises(ValueError, match="different ranks from 0 to 2"):
            group.split_group(ranks)
    with pytest.raises(NotImplementedError, match="cannot merge"):
        group.merge_remote_group(dist.HashStore(), 2)


def work_can_be_polled_and_names_its_source(group):
    rank = group.rank()
    work = group.allreduce(x := values(rank, 2), op=Op.MAX)
    deadline = time.monotonic() + 30
    while not work.is_completed():
        assert time.monotonic() < deadline
    same([x, *work.result()], [values(2, 2)] * 2)
    if rank == 2:
        dist.send(x, 0, group)
    elif rank == 0:
        assert dist.recv(x, group=group) == 2


def splits_are_groups_of_their_own(group):
    """gloo is no oracle here, because its own splits sometimes hang in torch 2.13."""
    for ranks in ([0, 1], [2, 1], [0, 1]):
        part = group.split_group(ranks, group_desc="pair")
        if group.rank() not in ranks:
            assert part is None
            continue
        order = sorted(ranks) if IS_2_13 else ranks
        assert (part.size(), part.group_desc) == (2, "pair")
        part.allgather(gathered := [torch.zeros(2), torch.zeros(2)], values(group.rank(), 2)).wait()
        same(gathered, [values(rank, 2) for rank in order])


def facts(group):
    before = group._get_sequence_number_for_group()
    dist.all_reduce(torch.ones(1), group=group)
    dist.broadcast(torch.ones(1), 0, group)
    group.get_group_store().set(f"from {group.rank()}", str(group.rank()))
    return [
        group._get_sequence_number_for_group() - before,
        group.get_group_store().get(f"from {(group.rank() + 1) % SIZE}"),
        dist.distributed_c10d._get_process_group_store(group).get("from 0"),
        CPU in group._device_types,
    ]


def coalescing_waits_for_every_call(group):
    rank = group.rank()
    for async_ops in (False, True):
        time.sleep(0.05 * (rank == 2))  # so that the others get to the end of the block first
        with dist._coalescing_manager(group, CPU, async_ops) as manager:
            dist.irecv(received := torch.zeros(2), (rank - 1) % SIZE, group)
            dist.isend(values(rank, 2), (rank + 1) % SIZE, group)
            dist.all_reduce(total := values(rank, 3), group=group)
        manager.wait()
        same([received, total], [values((rank - 1) % SIZE, 2), sum(values(n, 3) for n in range(3))])


def watched(group):
    """What the profiler and a dispatch mode see, and what meta and fake tensors give."""
    from torch._subclasses import FakeTensorMode
    from torch.utils._python_dispatch import TorchDispatchMode

    seen = []

    class Recorder(TorchDispatchMode):
        _should_skip_dynamo = classmethod(lambda cls: False)

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.name())
            return func(*args, **kwargs or {})

    def calls(x, out):
        dist.all_reduce(x, group=group)
        dist.broadcast(x, 1, group, async_op=True).wait()
        dist.all_gather_single(out, x, group)
        return out

    with torch.autograd.profiler.profile() as profile:
        results = [calls(values(group.rank(), 2), torch.zeros(6))]
        if group.name() == "zmqdist":
            work_can_be_polled_and_names_its_source(group)
    seen += [event.name for event in profile.function_events if "c10d::" in event.name][:3]
    with Recorder():
        results.append(calls(values(group.rank(), 2), torch.zeros(6)))
    if group.rank() == 0:  # these send nothing, so one rank may call them alone
        calls(torch.ones(2, device="meta"), torch.ones(6, device="meta"))
        with FakeTensorMode():
            calls(*(fakes := (torch.ones(2), torch.ones(6))))
        calls(*fakes)
    names = [name for name in seen if "c10d::" in name]
    assert len(names) == 6
    return [*results, str(names)]


def traced_functions_are_right_or_refused(group, tracers):
    """`tracers` maps a name to a function that traces, and to the calls that it must get right."""

    def blocking(x):
        dist.all_reduce(x := x * 1, group=group)
        return x + 0

    def asynchronous(x):
        dist.all_reduce(x := x * 1, group=group, async_op=True).wait()
        return x + 0

    def short_form(x):
        group.allreduce(x := x * 1).wait()
        return x + 0

    def by_broadcasts(x):
        parts = [x * 1 for _ in range(group.size())]
        for source, part in enumerate(parts):
            dist.broadcast(part, source, group)
        return sum(parts)

    def functional(x):
        return collectives.wait_tensor(collectives.all_reduce(x, "sum", group.group_name)) + 0

    collectives, rank = torch.ops._c10d_functional, group.rank()
    total = sum(values(n, 2) for n in range(group.size()))
    for name, (trace, must_work) in tracers.items():
        for function in (blocking, asynchronous, short_form, by_broadcasts, functional):
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # torch means to retire its older tracers
                    traced = trace(function, torch.zeros(2))
                    time.sleep(0.02 * rank)  # so that a graph that does not wait is found out
                    result = traced(values(rank, 2))
            except Exception:
                assert function.__name__ not in must_work, (name, function)
            else:
                assert result.equal(total), (name, function)


def quick_tracers_drop_no_call(group):
    def jit(function, x):
        return torch.jit.trace(function, x, check_trace=False)

    traced_functions_are_right_or_refused(group, {"jit.trace": (jit, [])})
    with warnings.catch_warnings(), pytest.raises(RuntimeError, match="jit.trace cannot record"):
        warnings.simplefilter("ignore")
        jit(lambda x: dist.broadcast(x, 0, group) or x, torch.zeros(2))


def callbacks_start_collectives_in_order_or_are_refused(group):
    def start(tensor):
        return dist.all_reduce(tensor, group=group, async_op=True).get_future()

    first, second = start(torch.ones(1)), start(torch.ones(1))
    with pytest.raises(RuntimeError, match="attached after a later call"):
        first.then(id).then(lambda _: start(torch.ones(1)).wait()).wait()
    assert second.then(lambda done: start(done.value()[0]).wait()[0]).wait() == SIZE**2

    assert isinstance(second, torch.Future) and len(torch.futures.wait_all([first, second])) == 2

    def go_on(_):
        sums.append(torch.ones(1))
        return start(sums[-1]).then(go_on) if len(sums) < 400 else finished.set()

    sums, finished = [], threading.Event()
    go_on(None)
    assert finished.wait(25) and sum(sums[:-1]) == 399 * SIZE


def integers_are_averaged_as_in_nccl(group):
    rank = group.rank()
    rows = torch.tensor([[1, -1, 7, 2**61, 0], [1, -2, -9, 2**61, 0], [2, -2, 1, 2**61 + 5, 0]])
    mean = torch.tensor([1, -1, 0, 2**61 + 1, 0])
    for async_op in (False, True):
        how = {"op": Op.AVG, "group": group, "async_op": async_op}
        with torch.inference_mode():
            x, y, z = (rows[rank].clone() for _ in range(3))
        small, first, second = torch.tensor(rank + 5, dtype=torch.uint8), x * 0, x * 0
        works = [
            dist.all_reduce(x, **how),
            dist.all_reduce(small, **how),
            dist.reduce(y, 1, **how),
            dist.reduce_scatter(first, [z, -z, z], **how),
            dist.reduce_scatter_single(second, torch.cat([z, -z, z]), **how),
        ]
        for work in filter(None, works):
            work.wait()
        signed = -mean if rank == 1 else mean
        expected = [mean, torch.tensor(6).byte(), mean if rank == 1 else rows[rank], signed, signed]
        same([x, small, y, first, second], expected)

    with pytest.raises(zmqdist.MismatchError, match="AVG"):
        dist.all_reduce(x := rows[rank].clone(), Op.AVG if rank else Op.SUM, group)
    same([x], [rows[rank]])
    with pytest.raises(TypeError, match="AVG has no meaning for bool"):
        dist.all_reduce(torch.tensor(True), Op.AVG, group)
    with pytest.raises(ValueError, match="its size must be 3 times"):
        dist.reduce_scatter_single(x, x.clone(), Op.AVG, group)


def timeouts_hold_and_are_torchs_errors(rank):
    first, second = dist.new_group([0, 1]), dist.new_group([1, 2])
    if rank != 1:
        group = second if rank else first
        if rank == 0:
            group.set_timeout(BRIEF)
        with pytest.raises(dist.DistBackendError, match="0.2 s") as raised:
            (group.barrier(timeout=BRIEF) if rank else group.allreduce(torch.ones(1))).wait()
        copy = pickle.loads(pickle.dumps(raised.value))
        assert type(copy) is zmqdist.DistTimeoutError and copy.ranks == [1]
    dist.barrier()


def a_backend_of_torchs_own_class(rank):
    assert isinstance(dist.group.WORLD._get_backend(CPU), c10d.Backend)
    mixed = dist.new_group(backend="cpu:zmqdist,cuda:gloo")
    names = [mixed._get_backend(torch.device(kind)).name() for kind in ("cpu", "cuda")]
    assert names == ["zmqdist", "gloo"]
    dist.all_reduce(x := values(rank, 2), Op.MAX, mixed)
    same([x], [values(2, 2)])

    for register in ("register_pre_hook", "register_post_hook"):
        group, calls = dist.new_group(), []
        getattr(group, register)(1, calls.append)
        dist.all_reduce(x, group=group)
        assert len(calls) == 1
    os.environ["TORCH_DIST_NAN_CHECK"] = "1"
    with pytest.raises(RuntimeError, match="NaN"):
        dist.all_reduce(torch.tensor(float("nan")), group=dist.new_group())


def check_all(rank):
    ours, gloo = dist.new_group(timeout=LONG), dist.new_group(backend="gloo", timeout=LONG)
    for case in (every_form, watched):
        same(case(ours), case(gloo))
    with torch.autograd.profiler.profile():  # then every call passes through the dispatcher
        profiled = every_form(ours) + collectives(ours, False)
    same(profiled, every_form(gloo) + collectives(gloo, False))
    assert facts(ours) == facts(gloo)
    quick_tracers_drop_no_call(ours)
    callbacks_start_collectives_in_order_or_are_refused(ours)
    splits_are_groups_of_their_own(ours)
    bad_arguments_are_refused(ours)
    work_can_be_polled_and_names_its_source(ours)
    coalescing_waits_for_every_call(ours)
    integers_are_averaged_as_in_nccl(ours)
    timeouts_hold_and_are_torchs_errors(rank)
    if not IS_2_13:
        a_backend_of_torchs_own_class(rank)
