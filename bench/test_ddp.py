"""A step of DDP and of FSDP2 on zmqdist, on torch's gloo, and with parts of the work left out."""

import pytest

import zmqdist
from bench.timing import in_turns, per_call, replay

ROUNDS = 41


def linear_layers():
    import torch

    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4)))


def timer(model, inputs):
    import torch

    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step():
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    def seconds():
        step()  # or the way that comes after gloo would seem slower
        torch.distributed.barrier()
        return per_call(step, 5, warm_up=0)

    return seconds


def step_times():
    import torch
    import torch.distributed as dist
    from torch.nn.parallel import DistributedDataParallel

    def communicate_nothing(state, bucket):
        done = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done

    def only_wait(state, bucket):
        if bucket.is_last():
            zmqdist.barrier()
        return communicate_nothing(state, bucket)

    hooks = {"barrier only": only_wait, "silent hook": communicate_nothing}
    torch.set_num_threads(1)
    dist.init_process_group("zmqdist")
    steps, inputs = {}, torch.randn(32, 1024, generator=torch.manual_seed(dist.get_rank()))
    for name, group in (
        ("zmqdist", dist.group.WORLD),
        ("gloo", dist.new_group(backend="gloo")),
        ("barrier only", dist.group.WORLD),
        ("silent hook", dist.group.WORLD),
        ("alone", None),
    ):
        model = linear_layers()
        model = DistributedDataParallel(model, process_group=group) if group else model
        if name in hooks:
            model.register_comm_hook(None, hooks[name])
        steps[name] = model

    samples = in_turns({name: timer(model, inputs) for name, model in steps.items()}, ROUNDS)
    torch.testing.assert_close(*(list(steps[name].parameters()) for name in ("zmqdist", "gloo")))
    dist.destroy_process_group()
    return samples


def sharded_step_times():
    import torch
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard

    torch.set_num_threads(1)
    dist.init_process_group("zmqdist")
    steps, inputs = {}, torch.randn(32, 1024, generator=torch.manual_seed(dist.get_rank()))
    for name in ("zmqdist", "ordinary buffers", "gloo"):
        group = dist.new_group(backend="gloo") if name == "gloo" else dist.group.WORLD
        model = linear_layers()
        for module in (*model, model):
            fully_shard(module, mesh=dist.DeviceMesh.from_group(group, "cpu"))
            module.set_allocate_memory_from_process_group_for_comm(name == "zmqdist")
        steps[name] = model

    samples = in_turns({name: timer(model, inputs) for name, model in steps.items()}, ROUNDS)
    ours, gloos = ([p.to_local() for p in steps[name].parameters()] for name in ("zmqdist", "gloo"))
    torch.testing.assert_close(ours, gloos)
    dist.destroy_process_group()
    return samples


@pytest.mark.parametrize(("table", "times"), [("ddp", step_times), ("fsdp", sharded_step_times)])
def test_step(race, monkeypatch, table, times):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    samples = zmqdist.launch(times, 2)[0]
    race(table, f"A step of {table.upper()}", replay(samples), rounds=ROUNDS)
