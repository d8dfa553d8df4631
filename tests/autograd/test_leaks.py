"""The training loop as a leak test, and the proof that each of its checks can fail."""

import ctypes
import gc
import os
import subprocess
import sys
import threading

import pytest

from tests.autograd import WORKERS
from tests.rpc.workers import leftovers, on_workers
from zmqdist import rpc

torch = pytest.importorskip("torch")

from zmqdist import autograd  # noqa: E402

kept = []


def train(worker, iterations, plant=lambda: None):
    a, b = (torch.ones(3, 3, requires_grad=True) for _ in range(2))
    for _ in range(iterations):
        with autograd.context() as context_id:
            r = rpc.rpc_sync(worker, torch.add, (a, b))
            for _ in range(5):
                r = rpc.rpc_sync(worker, torch.add, (a, r))
            r = rpc.remote(worker, torch.add, (a, r)).to_here()
            autograd.backward(context_id, [r.sum()])
            gradients = autograd.get_gradients(context_id)
            assert r.eq(8).all() and gradients[a].eq(7).all() and gradients[b].eq(1).all()
            assert len(gradients) == 2
        plant()


class Heap(ctypes.Structure):
    _fields_ = tuple((f"field{n}", ctypes.c_size_t) for n in range(10))


def usage():
    """Descriptors, Python's blocks, and the bytes in use on the C heap."""
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Heap
    heap = mallinfo()
    return len(os.listdir("/proc/self/fd")), sys.getallocatedblocks(), heap.field4 + heap.field7


def leaks(size, iterations, plant=lambda: None):
    """The names of the checks that fail."""
    workers = range(size)

    def measure():
        found = {what for each in leftovers(workers).values() for what in each}
        return found, [rpc.rpc_sync(worker, usage) for worker in workers]

    train(size - 1, 100)
    measure()
    _, before = measure()
    train(size - 1, iterations, plant)
    found, after = measure()
    for (fds, blocks, heap), (fds_now, blocks_now, heap_now) in zip(before, after, strict=True):
        found |= {"descriptors"} if fds_now > fds + 10 else set()  # a socket for a second thread
        found |= {"memory"} if blocks_now > blocks + 2000 or heap_now > heap + 2**21 else set()
    return found


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("iterations", [100, 10_000])
@pytest.mark.timeout(600)
@pytest.mark.slow
def test_training_leaves_nothing_behind(size, iterations):
    assert on_workers(WORKERS, leaks, size, iterations) == set()


PLANTS = {
    "contexts": lambda: kept.append(autograd.contexts._part_of(10**6 + len(kept))),
    "owned": lambda: kept.append(rpc.remote(0, int)),
    "calls": lambda: rpc.rpc_async(
        0, rpc.functions.async_execution(lambda: rpc.Future()), timeout=0.01
    ),
    "loans": lambda: kept.append(rpc.rpc_sync(0, torch.ones, (2**16,))),
    "descriptors": lambda: os.dup(1),
    "memory": lambda: kept.append(torch.ones(2**15)),
}


@pytest.mark.slow
def test_a_planted_leak_fails_each_check():
    def check():
        return leaks(1, 30, lambda: [plant() for plant in PLANTS.values()])

    assert on_workers(WORKERS, check) == set(PLANTS)


def under_leak_sanitizer(plant):
    """Runs with the sanitizer preloaded. Exits 1 if training made memory unreachable."""
    sanitizer = ctypes.CDLL(None)
    rpc.init_rpc("solo", rank=0, world_size=1)
    train(0, 3)
    sanitizer.__lsan_enable()
    train(0, 100, lambda: plant and sanitizer.malloc(1000))
    assert not leftovers([0])
    rpc.shutdown()
    assert threading.active_count() == 1
    os._exit(getattr(sanitizer, "__lsan_do_recoverable_leak_check")())


@pytest.mark.sanitizers
@pytest.mark.parametrize("plant", [False, True])
def test_leak_sanitizer_finds_nothing_but_a_planted_leak(plant):
    library = subprocess.check_output(["cc", "-print-file-name=liblsan.so"], text=True).strip()
    script = (
        "import ctypes; ctypes.CDLL(None).__lsan_disable()\n"  # imports leak a little, once
        f"from {__name__} import under_leak_sanitizer; under_leak_sanitizer({plant})"
    )
    env = os.environ | {"LD_PRELOAD": library, "PYTHONMALLOC": "malloc"}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert (done.returncode, "LeakSanitizer" in done.stderr) == (plant, plant), done.stderr[-5000:]
