"""A store whose server is in another process, beside a bare ZeroMQ round trip and torch's store."""

import contextlib
import subprocess
import sys
import threading
import time
from functools import partial

import pytest
import zmq

import zmqdist as dist
from bench.timing import per_call

STORE_SERVER = """
import sys, {0}
store = {0}.TCPStore("127.0.0.1", 0, is_master=True)
print(store.port, flush=True)
sys.stdin.read()
"""
BARE_SERVER = """
import zmq
router = zmq.Context().socket(zmq.ROUTER)
print(router.bind_to_random_port("tcp://127.0.0.1"), flush=True)
while True:
    router.send_multipart(router.recv_multipart())
"""


@contextlib.contextmanager
def server(code):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as process:
        try:
            yield int(process.stdout.readline())
        finally:
            process.kill()


@pytest.mark.parametrize("method", ["get", "add"])
def test_one_request(race, method):
    import torch.distributed

    with (
        server(STORE_SERVER.format("zmqdist")) as our_port,
        server(STORE_SERVER.format("torch.distributed")) as torch_port,
        server(BARE_SERVER) as bare_port,
        dist.TCPStore("127.0.0.1", our_port) as ours,
        zmq.Context() as context,
        context.socket(zmq.REQ) as bare,
    ):
        bare.connect(f"tcp://127.0.0.1:{bare_port}")
        calls = {"bare REQ/ROUTER": lambda: (bare.send(b"key"), bare.recv())}
        for name, store in (
            ("zmqdist", ours),
            ("torch", torch.distributed.TCPStore("127.0.0.1", torch_port)),
        ):
            store.set("key", "1")
            assert store.get("key") == b"1" and store.add("key", 1) == 2
            calls[name] = (
                partial(store.get, "key") if method == "get" else partial(store.add, "key", 1)
            )
        race(
            "store",
            method,
            {name: partial(per_call, call, 1000) for name, call in calls.items()},
            rounds=15,
        )


@pytest.mark.parametrize("clients", [64])
def test_barrier_for_each_client(race, clients, repeats=20):
    with server(STORE_SERVER.format("zmqdist")) as port, contextlib.ExitStack() as stack:
        stores = [stack.enter_context(dist.TCPStore("127.0.0.1", port)) for _ in range(clients)]

        def measure():
            threads = [
                threading.Thread(
                    target=per_call, args=(partial(s.barrier, "b", clients), repeats, 0)
                )
                for s in stores
            ]
            start = time.perf_counter()
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
            return (time.perf_counter() - start) / repeats / clients

        race("store", f"barrier among {clients}, for each client", {"zmqdist": measure}, rounds=5)
