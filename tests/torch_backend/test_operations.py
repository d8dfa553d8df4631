"""Every c10d call gives what it gives on gloo, or what one process computes where gloo has none."""

import os
import subprocess
import sys
import warnings
from datetime import timedelta

import pytest

import zmqdist

torch = pytest.importorskip("torch")
dist = torch.distributed


def values(rank, *shape, dtype=torch.float32):
    return (torch.arange(torch.Size(shape).numel()).reshape(shape) % 11 + 3 * rank + 1).to(dtype)


def collectives(group, async_op):
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    last, how = dist.get_global_rank(group, size - 1), {"group": group, "async_op": async_op}
    results = []

    def keep(result, work):
        assert (work is not None) == async_op
        if work:
            work.wait()
        results.append(result)

    def blanks(*shape):
        return [torch.zeros(shape) for _ in range(size)]

    for op in ("SUM", "PRODUCT", "MIN", "MAX", "AVG", "BAND", "BOR", "BXOR"):
        x = values(rank, 5, 3, dtype=torch.int64 if op[0] == "B" else torch.float64)
        keep(x, dist.all_reduce(x, getattr(dist.ReduceOp, op), **how))
    for dtype in (torch.bfloat16, torch.float16, torch.complex64, torch.uint8):
        keep(x := values(rank, 40_000, dtype=dtype), dist.all_reduce(x, **how))
    keep(x := values(rank, 4, 2), dist.broadcast(x, last, **how))
    keep(x := values(rank, 4), dist.broadcast(x, group_src=0, **how))
    x = values(rank, 7)
    keep(x if rank == size - 1 else None, dist.reduce(x, last, dist.ReduceOp.MAX, **how))
    keep(out := blanks(2, 3), dist.all_gather(out, values(rank, 2, 3), **how))
    keep(out := torch.zeros(2 * size, 3), dist.all_gather_single(out, values(rank, 2, 3), **how))
    out = blanks(3) if rank == size - 1 else None
    keep(out, dist.gather(values(rank, 3), out, last, **how))
    pieces = [values(10 * rank + n, 3) for n in range(size)]
    keep(x := torch.zeros(3), dist.scatter(x, pieces if rank == size - 1 else None, last, **how))
    keep(x := torch.zeros(3), dist.reduce_scatter(x, pieces, **how))
    keep(x := torch.zeros(3), dist.reduce_scatter_single(x, torch.cat(pieces), **how))
    keep(x := torch.zeros(3 * size), dist.all_to_all_single(x, torch.cat(pieces), **how))
    sent, got = list(range(size)), [rank] * size
    x = torch.zeros(sum(got), 2)
    keep(x, dist.all_to_all_single(x, values(rank, sum(sent), 2), got, sent, **how))
    keep(None, dist.barrier(**how))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch means to retire these two
        keep(xs := [values(rank, 2), values(rank, 3, 2)], dist.all_reduce_coalesced(xs, **how))
    sparse = torch.sparse_coo_tensor([[rank, 3]], [1.0, 2.0 + rank], (5,), check_invariants=True)
    dist.all_reduce(sparse, group=group)
    return [*results, sparse.to_dense()]


def messages_and_objects(group):
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    after, before = (dist.get_global_rank(group, (rank + step) % size) for step in (1, -1))
    first, results = dist.get_global_rank(group, 0), []

    ring = [
        (dist.isend, values(rank, 50_000), after),
        (dist.irecv, x := torch.zeros(50_000), before),
    ]
    for work in dist.batch_isend_irecv([dist.P2POp(*each, group, 5) for each in ring]):
        work.wait()
    results.append(x)
    if rank == 1:
        dist.send(values(7, 2), first, group, tag=3)
        dist.send_object_list(["a", {"b": 2}], first, group)
    elif rank == 0:
        results += [dist.recv(x := torch.zeros(2), group=group, tag=3), x]
        results += [dist.recv_object_list(received := [None, None], after, group), str(received)]

    dist.all_gather_object(gathered := [None] * size, "x" * rank, group)
    dist.broadcast_object_list(told := [rank, "why"], first, group)
    dist.gather_object(rank**2, collected := [None] * size if rank == 0 else None, first, group)
    dist.scatter_object_list(share := [None], [f"to {n}" for n in range(size)], first, group)
    return [*results, str([gathered, told, collected, share])]


def same(ours, gloos):
    for index, (a, b) in enumerate(zip(ours, gloos, strict=True)):
        assert a == b if isinstance(a, str) else not torch.testing.assert_close(a, b), index


def compare_with_gloo(rank):
    from tests.torch_backend import group_cases

    dist.init_process_group("zmqdist")
    assert dist.get_backend() == dist.group.WORLD.name() == "zmqdist"
    assert dist.new_group(backend="cpu:gloo").name() == "gloo"
    for ranks in ([0, 1, 2], [1, 2]):
        ours = dist.new_group(ranks) if len(ranks) < 3 else dist.group.WORLD
        gloo = dist.new_group(ranks, backend="gloo")
        if rank in ranks:
            for async_op in (False, True):
                same(collectives(ours, async_op), collectives(gloo, async_op))
            same(messages_and_objects(ours), messages_and_objects(gloo))

    outputs = [torch.zeros(rank + n) for n in range(3)]
    dist.all_to_all(outputs, [values(10 * rank + n, rank + n) for n in range(3)])
    same(outputs, [values(10 * n + rank, rank + n) for n in range(3)])
    with dist._coalescing_manager():
        dist.all_gather_single(first := torch.zeros(6), values(rank, 2))
        dist.all_gather_single(second := torch.zeros(3), values(rank, 1))
    same([first, second], [torch.cat([values(n, width) for n in range(3)]) for width in (2, 1)])
    future = (work := dist.all_reduce(values(rank, 2), async_op=True)).get_future()
    assert work.wait() and work.is_completed() and work.exception() is None
    same(
        future.then(lambda done: [done.value()[0] * 2]).wait(),
        [2 * sum(values(n, 2) for n in range(3))],
    )

    with pytest.raises(zmqdist.MismatchError, match="rank 2 passed int32"):
        dist.all_reduce(values(rank, 2, dtype=torch.int32 if rank == 2 else torch.float32))
    late = dist.new_group([1, 2])
    if rank == 1:
        with pytest.raises(zmqdist.DistTimeoutError) as raised:
            dist.barrier(late, timeout=timedelta(seconds=0.2))
        assert raised.value.ranks == [2]
    dist.barrier()
    group_cases.check_all(rank)
    dist.destroy_process_group()


def test_every_call_matches_gloo(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    zmqdist.spawn(compare_with_gloo, nprocs=3)


@pytest.mark.parametrize(
    "name",
    ["DistError", "DistBackendError", "DistNetworkError", "DistStoreError", "QueueEmptyError"],
)
def test_our_errors_are_torchs_too(name):
    assert issubclass(getattr(zmqdist, name), getattr(dist, name))


SCRIPT = """
import sys, torch, torch.distributed as dist

def work(rank=None):
    assert "zmqdist.process_group" not in sys.modules
    where = () if rank is None else ("file://" + sys.argv[1], None, 2, rank)
    dist.init_process_group("zmqdist", *where)
    dist.all_reduce(total := torch.tensor(dist.get_rank() + 1))
    sys.stdout.write(f"sum {total.item()}\\n")

if __name__ == "__main__":
    torch.multiprocessing.spawn(work, nprocs=2) if sys.argv[1:] else work()
"""


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", "multiprocessing"])
def test_the_name_is_enough_under_torchs_own_launchers(tmp_path, launcher):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    torchrun = (
        "-m torch.distributed.run --nproc-per-node 2 --local-addr 127.0.0.1 --rdzv-backend c10d"
    )
    command = [*torchrun.split(), "--rdzv-endpoint", "127.0.0.1:0", script]
    command = command if launcher == "torchrun" else [script, tmp_path / "store"]
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stdout) == (0, "sum 3\n" * 2), done.stderr


def test_registering_cannot_fail():
    code = "import sys, zmqdist.torch_backend as b; sys.modules['torch'] = None; b.register()"
    assert subprocess.run([sys.executable, "-c", code], env=os.environ).returncode == 0
