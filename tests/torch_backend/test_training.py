"""Parallel training on the backend ends where one process with the whole batch does."""

import os
import signal
import subprocess
import sys

import pytest

import zmqdist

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


def train(model, rows=slice(None), steps=4):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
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

    def chained(_, bucket):
        """As PowerSGD does, it starts a collective inside a callback and waits for it there."""
        total = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
        return total.then(lambda f: dist.all_reduce(f.value()[0] / 4, async_op=True).result()[0])

    (model := wrapped(bucket_cap_mb=1e-4)).register_comm_hook(None, chained)
    close(train(model, own), expected)

    def uneven(group):
        with (model := wrapped(group)).join():
            return train(model, own, steps=2 + 3 * rank)

    def sparse(group):
        torch.manual_seed(0)
        model = nn.parallel.DistributedDataParallel(
            nn.Embedding(9, 2, sparse=True), process_group=group
        )
        model(torch.tensor([rank, 5])).sum().backward()
        return model.module.weight.grad.to_dense()

    for case in (uneven, sparse):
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


def everything(rank, folder):
    dist.init_process_group("zmqdist")
    data_parallel(rank)
    sharded(rank, folder)
    dist.destroy_process_group()


def test_ddp_fsdp_dtensor_functional_collectives_and_checkpoints(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    zmqdist.spawn(everything, (tmp_path,), 2)


def lose_a_rank():
    dist.init_process_group("zmqdist")
    model = nn.parallel.DistributedDataParallel(nn.Linear(8, 4))
    train(model)
    loss = model(batch(0)).sum()
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(zmqdist.PeerFailedError) as raised:
        loss.backward()
    print("blamed", raised.value.ranks)


def test_a_death_during_backward_raises_our_error(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"from {__name__} import lose_a_rank; lose_a_rank()")
    command = [sys.executable, "-m", "zmqdist", "run", "-n", "2", "--keep-going", script]
    env = os.environ | {"PYTHONPATH": os.getcwd()}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=100)
    assert done.stdout == "[0] blamed [1]\n" and "[0]" not in done.stderr, done.stderr
