"""RPC beside torch.distributed.rpc, and where a loan overtakes frames."""

import operator
from functools import partial

import pytest

import zmqdist as dist
from bench.timing import per_call
from zmqdist.base.units import KIB, MIB, format_bytes
from zmqdist.transports.tuning import LOAN_FROM

CASES = ["rpc_sync", "rpc_async, then wait", "pipelined rpc_async", "64 MiB echo"]
ROUNDS = 31  # many short turns, since the machine's speed drifts within seconds


def echo(value):
    return value


def measure(rpc, case):
    import torch

    if case == "rpc_sync":
        assert rpc.rpc_sync("1", operator.add, (1, 2)) == 3
        return per_call(partial(rpc.rpc_sync, "1", operator.add, (1, 2)), 300)
    if case == "rpc_async, then wait":
        assert rpc.rpc_async("1", operator.add, (1, 2)).wait() == 3
        return per_call(lambda: rpc.rpc_async("1", operator.add, (1, 2)).wait(), 300)
    if case == "pipelined rpc_async":

        def pipeline():
            futures = [rpc.rpc_async("1", operator.add, (n, 1)) for n in range(1000)]
            assert [future.wait() for future in futures] == list(range(1, 1001))

        return per_call(pipeline, 1) / 1000
    tensor = torch.arange(64 * MIB // 4, dtype=torch.int32)
    assert rpc.rpc_sync("1", echo, (tensor,)).equal(tensor)
    return per_call(partial(rpc.rpc_sync, "1", echo, (tensor,)), 2, warm_up=2)


def in_turns():
    from torch.distributed import rpc as torch_rpc

    rank, libraries = dist.get_rank(), {"zmqdist": dist.rpc, "torch": torch_rpc}
    for rpc in libraries.values():
        rpc.init_rpc(str(rank), rank=rank, world_size=2)
    samples = {(case, library): [] for case in CASES for library in libraries}
    for _ in range(ROUNDS if rank == 0 else 0):
        for (case, library), seconds in samples.items():
            seconds.append(measure(libraries[library], case))
    for rpc in libraries.values():
        rpc.shutdown()
    return samples


@pytest.fixture(scope="module")
def samples():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME"):
            patch.setenv(name, "lo")
        return dist.launch(in_turns, 2)[0]


@pytest.mark.parametrize("case", CASES)
def test_beside_torch(race, samples, case):
    measures = {library: samples[case, library].pop for library in ("zmqdist", "torch")}
    race("rpc", case, measures, rounds=ROUNDS)


@pytest.mark.parametrize("size", [16 * KIB, 64 * KIB, 256 * KIB, MIB])
def test_loan_or_frames(race, size):
    def echo_time(loan_from):
        import numpy as np

        from zmqdist.rpc.agent import messages

        messages.LOAN_FROM = loan_from
        dist.rpc.init_rpc(str(dist.get_rank()))
        call = partial(dist.rpc.rpc_sync, 1, echo, (np.ones(size, np.uint8),))
        seconds = per_call(call, 500) if dist.get_rank() == 0 else None
        dist.rpc.shutdown()
        return seconds

    ways = {
        "zmqdist": LOAN_FROM,
        "always a loan": 4 * KIB,
        "always frames": 2**40,
    }
    measures = {name: lambda n=n: dist.launch(echo_time, 2, (n,))[0] for name, n in ways.items()}
    race("loans", f"echo {format_bytes(size)}", measures, rounds=3)
