"""RPC beside torch's and a bare ZeroMQ round trip, and where a loan overtakes frames."""

import contextlib
import itertools
import operator
import os
import signal
import threading
from collections import defaultdict
from functools import partial

import pytest
import zmq

import zmqdist as dist
from bench.timing import per_call, replay
from zmqdist.base.units import KIB, MIB, format_bytes
from zmqdist.transports.tuning import LOAN_FROM

CASES = [
    "rpc_sync",
    "rpc_async, then wait",
    "pipelined rpc_async",
    "64 MiB echo",
    "backward",
    "forward and backward",
]
BARE = "bare REQ/ROUTER"
ROUNDS = 31  # many short turns, since the machine's speed drifts within seconds


def echo(value):
    return value


def measure_backward(library, with_forward):
    import torch

    a, b = (torch.ones(3, 3, requires_grad=True) for _ in range(2))

    def step(passes):
        with library.autograd.context() as context_id:
            loss = library.rpc.rpc_sync("1", torch.add, (a, b)).sum()
            for _ in range(passes):
                library.autograd.backward(context_id, [loss], retain_graph=True)
            assert library.autograd.get_gradients(context_id)[a][0, 0] == passes

    return (
        per_call(partial(step, 1), 30) if with_forward else per_call(partial(step, 100), 1, 0) / 100
    )


def measure(library, case):
    import torch

    rpc = library.rpc
    if case.endswith("backward"):
        return measure_backward(library, with_forward=case != "backward")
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


def serve_bare(endpoint):
    """Echoes from a thread of the callee, over ipc as RPC does, until it is sent "stop"."""

    def serve():
        with zmq.Context() as context, context.socket(zmq.ROUTER) as router:
            router.bind(endpoint)
            while (frames := router.recv_multipart())[-1] != b"stop":
                router.send_multipart(frames)

    threading.Thread(target=serve).start()


def measure_bare(endpoint):
    dist.rpc.rpc_sync("1", serve_bare, (endpoint,))
    with zmq.Context() as context, context.socket(zmq.REQ) as socket:
        socket.connect(endpoint)
        seconds = per_call(lambda: (socket.send(b"call"), socket.recv()), 300, warm_up=10)
        socket.send(b"stop")
    return seconds


def library_named(name):
    import torch.distributed.autograd

    return dist if name == "zmqdist" else torch.distributed


def start_rpc(name):
    library_named(name).rpc.init_rpc(str(dist.get_rank()), rank=dist.get_rank(), world_size=2)
    return os.getpid()


def on_rank_0(ranks, function, *args):
    return ranks.run(lambda: None if dist.get_rank() else function(*args))[0]


def measure_all(name):
    return {case: measure(library_named(name), case) for case in CASES}


@contextlib.contextmanager
def stopped(pids):
    try:
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """Each library has a job of its own. An idle worker of torch's keeps a core busy, so those are
    stopped during the others' turns."""
    folder, found = tmp_path_factory.mktemp("rpc"), {case: defaultdict(list) for case in CASES}
    with pytest.MonkeyPatch.context() as patch:
        for name in ("GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME"):
            patch.setenv(name, "lo")
        with dist.start(2) as ours, dist.start(2) as theirs:
            ours.run(start_rpc, "zmqdist")
            pids = theirs.run(start_rpc, "torch")
            for turn in range(ROUNDS):
                with stopped(pids):
                    bare = on_rank_0(ours, measure_bare, f"ipc://{folder}/{turn}")
                    times = {"zmqdist": on_rank_0(ours, measure_all, "zmqdist")}
                times["torch"] = on_rank_0(theirs, measure_all, "torch")
                for name, case in itertools.product(times, CASES):
                    found[case][name].append(times[name][case])
                found["rpc_sync"][BARE].append(bare)
            for name, ranks in (("zmqdist", ours), ("torch", theirs)):
                ranks.run(lambda name=name: library_named(name).rpc.shutdown())
    return found


@pytest.mark.parametrize("case", CASES)
def test_beside_torch(race, samples, case):
    race("rpc", case, replay(samples[case]), rounds=ROUNDS)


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
