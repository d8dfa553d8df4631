"""A DistributedDataParallel step on torch's gloo, on zmqdist, and with no communication."""

from functools import partial

import zmqdist
from bench.timing import in_turns, per_call, replay

ROUNDS = 41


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
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4)))
        model = DistributedDataParallel(model, process_group=group) if group else model
        if name in hooks:
            model.register_comm_hook(None, hooks[name])
        steps[name] = model, torch.optim.SGD(model.parameters(), lr=0.01)

    def seconds(model, optimizer):
        def step():
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()

        step()  # or the way that comes after gloo would seem slower
        dist.barrier()
        return per_call(step, 5, warm_up=0)

    samples = in_turns({name: partial(seconds, *each) for name, each in steps.items()}, ROUNDS)
    torch.testing.assert_close(*(list(steps[name][0].parameters()) for name in ("zmqdist", "gloo")))
    dist.destroy_process_group()
    return samples


def test_ddp_step(race, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    samples = zmqdist.launch(step_times, 2)[0]
    race("ddp", "4 x Linear(1024, 1024), batch 32, 2 ranks", replay(samples), rounds=ROUNDS)
