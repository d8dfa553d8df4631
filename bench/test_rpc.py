"""RPC beside torch.distributed.rpc, and where a loan overtakes frames."""

import operator
import time
from functools import partial

import pytest

import zmqdist as dist
from zmqdist.units import KIB, MIB, format_bytes


def echo(value):
    return value


def per_call(call, repeats):
    call()
    call()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def measure(rpc, case):
    import torch

    if case == "rpc_sync":
        assert rpc.rpc_sync("1", operator.add, (1, 2)) == 3
        return per_call(partial(rpc.rpc_sync, "1", operator.add, (1, 2)), 1000)
    if case == "pipelined rpc_async":

        def pipeline():
            futures = [rpc.rpc_async("1", operator.add, (n, 1)) for n in range(1000)]
            assert [future.wait() for future in futures] == list(range(1, 1001))

        return per_call(pipeline, 2) / 1000
    tensor = torch.arange(64 * MIB // 4, dtype=torch.int32)
    assert rpc.rpc_sync("1", echo, (tensor,)).equal(tensor)
    return per_call(partial(rpc.rpc_sync, "1", echo, (tensor,)), 5)


def run(library, case):
    if library == "torch":
        from torch.distributed import rpc

        options = rpc.TensorPipeRpcBackendOptions()
    else:
        rpc, options = dist.rpc, None
    rank = dist.get_rank()
    rpc.init_rpc(str(rank), rank=rank, world_size=2, rpc_backend_options=options)
    seconds = measure(rpc, case) if rank == 0 else None
    dist.barrier()
    rpc.shutdown()
    return seconds


@pytest.mark.parametrize("case", ["rpc_sync", "pipelined rpc_async", "64 MiB echo"])
def test_beside_torch(race, monkeypatch, case):
    for name in ("GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    measures = {
        library: lambda library=library: dist.launch(run, 2, (library, case))[0]
        for library in ("zmqdist", "torch")
    }
    race("rpc", case, measures, rounds=5)


@pytest.mark.parametrize("size", [16 * KIB, 64 * KIB, 256 * KIB, MIB])
def test_loan_or_frames(race, size):
    def echo_time(loan_from):
        import numpy as np

        from zmqdist.rpc import messages

        messages.LOAN_FROM = loan_from
        dist.rpc.init_rpc(str(dist.get_rank()))
        call = partial(dist.rpc.rpc_sync, 1, echo, (np.ones(size, np.uint8),))
        seconds = per_call(call, 500) if dist.get_rank() == 0 else None
        dist.rpc.shutdown()
        return seconds

    ways = {
        "zmqdist": dist.rpc.messages.LOAN_FROM,
        "always a loan": 4 * KIB,
        "always frames": 2**40,
    }
    measures = {name: lambda n=n: dist.launch(echo_time, 2, (n,))[0] for name, n in ways.items()}
    race("loans", f"echo {format_bytes(size)}", measures, rounds=3)
