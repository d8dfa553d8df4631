"""A DistributedDataParallel step on torch's gloo, on zmqdist, and with no communication."""

import statistics
import time

import zmqdist


def step_times():
    import torch
    import torch.distributed as dist
    from torch.nn.parallel import DistributedDataParallel

    def communicate_nothing(state, bucket):
        done = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done

    torch.set_num_threads(1)
    dist.init_process_group("zmqdist")
    steps, inputs = {}, torch.randn(32, 1024, generator=torch.manual_seed(dist.get_rank()))
    for name, group in (
        ("zmqdist", dist.group.WORLD),
        ("gloo", dist.new_group(backend="gloo")),
        ("silent hook", dist.group.WORLD),
        ("alone", None),
    ):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4)))
        model = DistributedDataParallel(model, process_group=group) if group else model
        if name == "silent hook":
            model.register_comm_hook(None, communicate_nothing)
        steps[name] = model, torch.optim.SGD(model.parameters(), lr=0.01)

    def seconds(model, optimizer, repeats=5):
        dist.barrier()
        start = time.perf_counter()
        for _ in range(repeats):
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()
        return (time.perf_counter() - start) / repeats

    turns = [{name: seconds(*each) for name, each in steps.items()} for _ in range(42)][1:]
    torch.testing.assert_close(*(list(steps[name][0].parameters()) for name in ("zmqdist", "gloo")))
    dist.destroy_process_group()
    return {name: statistics.median(turn[name] for turn in turns) for name in steps}


def test_ddp_step(race, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    times = zmqdist.launch(step_times, 2)[0]  # they take turns inside one job
    measures = {name: lambda seconds=seconds: seconds for name, seconds in times.items()}
    race("ddp", "4 x Linear(1024, 1024), batch 32, 2 ranks", measures, rounds=1)
