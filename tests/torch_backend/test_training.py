"""Parallel training on the backend ends where one process with the whole batch does."""

import gc
import os
import signal
import subprocess
import sys
from unittest import mock

import pytest

import zmqdist
from zmqdist.api.shared_arrays import own_arena

torch = pytest.importorskip("torch")
dist, nn = torch.distributed, torch.nn
close = torch.testing.assert_close


class Net(nn.Module):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__()
        self.first, self.second, self.unused = nn.Linear(8, 16), nn.Linear(16, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.second(self.first(x).tanh())


def batch(step):
    return torch.randn(8, 8, generator=torch.Generator().manual_seed(step))


def train(model, rows=slice(None), steps=4, rate=0.1):
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    for step in range(steps):
        optimizer.zero_grad()
        model(batch(step)[rows]).square().mean().backward()
        optimizer.step()
    return list(model.parameters())


def data_parallel(rank):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    own, expected = slice(rank, None, 2), train(Net())
    gloo = dist.new_group(backend="gloo")

    def wrapped(group=None, **options):
        return nn.parallel.DistributedDataParallel(
            Net(), process_group=group, find_unused_parameters=True, **options
        )

    close(train(wrapped(), own), expected)
    close(train(wrapped(bucket_cap_mb=1e-4, gradient_as_bucket_view=True), own), expected)
    for hook, tolerance in (
        (default_hooks.allreduce_hook, 1e-6),
        (default_hooks.fp16_compress_hook, 1e-3),
    ):
        (model := wrapped()).register_comm_hook(None, hook)
        close(train(model, own), expected, atol=tolerance, rtol=0)

    for kind in dist.BuiltinCommHookType.__members__.values():
        (model := wrapped(bucket_cap_mb=1e-4))._register_builtin_comm_hook(kind)
        close(train(model, own), expected, atol=1e-3, rtol=0)

    def chained(_, bucket):
        """As PowerSGD does, it starts a collective inside a callback and waits for it there."""
        total = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
        return total.then(lambda f: dist.all_reduce(f.value()[0] / 4, async_op=True).result()[0])

    (model := wrapped(bucket_cap_mb=1e-4)).register_comm_hook(None, chained)
    close(train(model, own), expected)

    def uneven(group):
        with (model := wrapped(group)).join():
            return train(model, own, steps=2 + 3 * rank)

    def compressed(group):
        model = wrapped(group)
        model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
        with model.join():
            return train(model, own, steps=2 + rank)

    def python_never_waits_for_a_future():
        """Rank 1 starts the call only once rank 0 has the future."""
        if rank == 1:
            dist.barrier(gloo)
        future = dist.all_reduce(torch.ones(2).half(), async_op=True).get_future()
        if rank == 0:
            dist.barrier(gloo)
        assert future.wait()[0].tolist() == [2, 2]

    def sparse(group):
        torch.manual_seed(0)
        model = nn.parallel.DistributedDataParallel(
            nn.Embedding(9, 2, sparse=True), process_group=group
        )
        model(torch.tensor([rank, 5])).sum().backward()
        return model.module.weight.grad.to_dense()

    python_never_waits_for_a_future()
    for case in (uneven, compressed, sparse):
        close(case(None), case(gloo))


def sharded(rank, folder):
    import torch.distributed._functional_collectives as functional
    from torch.distributed import checkpoint
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))

    def shard(model):
        fully_shard(model.first, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    model, expected = shard(Net()), train(Net())
    close([each.full_tensor() for each in train(model, slice(rank, None, 2))], expected)

    checkpoint.save(model.state_dict(), checkpoint_id=folder)
    restored = Net()
    checkpoint.load(restored.state_dict(), checkpoint_id=folder)
    close(list(restored.parameters()), expected)

    a, b = batch(1), batch(2)
    product = distribute_tensor(a, mesh, [Shard(1)]) @ distribute_tensor(b, mesh, [Shard(0)])
    close(
        product.redistribute(mesh, [Shard(0)]).redistribute(mesh, [Shard(1)]).full_tensor(), a @ b
    )
    grid = dist.device_mesh.init_device_mesh("cpu", (2, 1), mesh_dim_names=("rows", "columns"))
    close(DTensor.from_local(a, grid, [Partial(), Replicate()]).full_tensor(), 2 * a)

    world, own = dist.group.WORLD, batch(rank)
    close(functional.all_reduce(own, "avg", world) + 0, (batch(0) + batch(1)) / 2)
    close(functional.broadcast(own, 1, world) + 0, batch(1))
    close(functional.all_gather_single(own, 0, world) + 0, torch.cat([batch(0), batch(1)]))
    close(
        functional.reduce_scatter_single(own, "sum", 0, world) + 0,
        (batch(0) + batch(1)).chunk(2)[rank],
    )
    swapped = torch.cat([batch(n).chunk(2)[rank] for n in range(2)])
    close(functional.all_to_all_single(own, None, None, world) + 0, swapped)
    close(
        [t + 0 for t in functional.all_reduce_coalesced([own, own[0]], "sum", world)][1],
        batch(0)[0] + batch(1)[0],
    )


class Checkpointed(nn.Sequential):
    def forward(self, x):
        from torch.utils.checkpoint import checkpoint

        return self[2](self[1](checkpoint(self[0], x.requires_grad_(), use_reentrant=True)))


def in_shared_memory(rank):
    """Large buckets and FSDP's buffers take the direct path, and give the same numbers."""
    from torch.distributed.fsdp import fully_shard

    def wide():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(8, 600), nn.Tanh(), nn.Linear(600, 600, bias=False))

    def train_and_count(model):
        before = zmqdist.transport_stats()["direct"]["calls"]
        parameters = train(model, slice(rank, None, 2), steps=5)
        close([getattr(each, "full_tensor", each.clone)() for each in parameters], expected)
        return zmqdist.transport_stats()["direct"]["calls"] - before

    ddp, expected, arena = nn.parallel.DistributedDataParallel, train(wide(), steps=5), own_arena()

    def held():
        gc.collect()
        return os.fstat(arena._segment.fileno()).st_blocks

    assert train_and_count(ddp(wide())) == 3  # DDP makes new buckets after the first step
    assert train_and_count(ddp(wide(), find_unused_parameters=True)) == 4
    assert train_and_count(ddp(wide(), gradient_as_bucket_view=True)) == 0
    with mock.patch("shm.free_bytes", lambda: 2**22 if rank else 2**30):
        assert train_and_count(ddp(wide())) == 0
    with torch.profiler.profile():  # which sends each call through torch's dispatcher
        train_and_count(ddp(wide()))
    (model := ddp(wide()))._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    close(train(model, slice(rank, None, 2), steps=5), expected, atol=1e-3, rtol=0)
    model = Checkpointed(*wide())  # whose last bucket is small, and is ready in the inner pass
    assert train_and_count(ddp(model, bucket_cap_mb=1)) > 0
    del model
    assert held() == 0

    group = dist.new_group()
    model = fully_shard(wide(), mesh=dist.DeviceMesh.from_group(group, "cpu"))
    model.set_allocate_memory_from_process_group_for_comm(True)
    model.set_gradient_divide_factor(4.0)
    parameters = train(model, slice(rank, None, 2), steps=10, rate=0.2)
    close([each.full_tensor() for each in parameters], train(wide(), steps=10))
    assert zmqdist.transport_stats(group)["direct"]["calls"] >= 10
    assert 0 < held() * 512 < 4 * sum(each.nbytes for each in expected)
    del model, parameters
    held()
    dist.destroy_process_group(group)
    assert held() == 0


def lose_a_rank():
    model = nn.parallel.DistributedDataParallel(nn.Linear(8, 10_000))
    train(model)
    loss = model(batch(0)).sum()
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(zmqdist.PeerFailedError) as raised:
        loss.backward()
    print("blamed", raised.value.ranks)


def everything():
    rank = int(os.environ["RANK"])
    dist.init_process_group("zmqdist")
    data_parallel(rank)
    sharded(rank, sys.argv[1])
    in_shared_memory(rank)
    print("trained", flush=True)
    print("trained", file=sys.stderr, flush=True)
    lose_a_rank()


def test_ddp_fsdp_dtensor_and_checkpoints_and_then_a_death_during_backward(tmp_path):
    """One job does both, because its ranks take seconds to import what DDP needs."""
    script = tmp_path / "script.py"
    script.write_text(f"from {__name__} import everything; everything()")
    command = [sys.executable, "-m", "zmqdist", "run", "-n", "2", "--keep-going", script, tmp_path]
    env = os.environ | {"PYTHONPATH": os.getcwd(), "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=100)
    lines = sorted(done.stdout.splitlines())
    assert lines == ["[0] blamed [1]", "[0] trained", "[1] trained"], done.stderr
    assert "[0]" not in done.stderr.partition("[0] trained")[2], done.stderr
