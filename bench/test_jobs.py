"""Whole jobs: starting one, what it weighs, how it grows, and how it waits and fails."""

import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import zmqdist as dist
from bench.contenders import MPIS, environment, mpi_command, zmqdist_command
from bench.memory import memory
from bench.timing import per_call
from zmqdist.base.units import GIB, MIB, format_bytes

FIRST_BARRIER = {
    "zmqdist": "import zmqdist as d; d.init_process_group(); d.barrier(); first = not d.get_rank()",
    "torchrun": "import torch.distributed as d; d.init_process_group('gloo'); d.barrier(); "
    "first = d.get_rank() == 0",
    "mpi": "from mpi4py.MPI import COMM_WORLD as w; w.Barrier(); first = w.rank == 0",
}


def test_launch_to_first_barrier(race, tmp_path):
    def measure(launcher, library):
        script = tmp_path / f"first_{library}.py"
        script.write_text(
            f"import numpy, time\n{FIRST_BARRIER[library]}\nif first: print(time.time())"
        )
        start = time.time()
        done = subprocess.run(
            [*launcher, script], env=environment(), capture_output=True, check=True
        )
        return float(done.stdout.split()[-1]) - start

    torchrun = [
        Path(sys.executable).with_name("torchrun"),
        "--nproc-per-node=4",
        "--master-addr=127.0.0.1",
    ]
    measures = {
        "zmqdist": partial(measure, zmqdist_command(4), "zmqdist"),
        **{name: partial(measure, mpi_command(name, 4), "mpi") for name in MPIS},
        "torchrun": partial(measure, torchrun, "torchrun"),
    }
    race("launch", "launch to first barrier, 4 ranks", measures, rounds=7)


def test_memory_of_a_rank(race, tmp_path):
    script = tmp_path / "resident.py"
    script.write_text(
        f"import numpy\n{FIRST_BARRIER['zmqdist']}\nd.all_reduce(numpy.ones(2**17))\n"
        "print(open('/proc/self/statm').read().split()[1])"
    )

    def measure():
        lines = subprocess.check_output([*zmqdist_command(2), script]).splitlines()
        return max(int(line.split()[-1]) for line in lines) * os.sysconf("SC_PAGESIZE")

    race("jobs", "RSS of a rank after a 1 MiB all_reduce", {"zmqdist": measure}, unit="B", rounds=3)


def test_memory_added_by_a_large_collective(race):
    def added():
        array = np.ones(GIB // 4, np.float32)
        before = memory("VmRSS")
        dist.all_reduce(array)
        assert array[-1] == 2
        return memory("VmHWM") - before

    measures = {"zmqdist": lambda: max(dist.launch(added, 2))}
    race("jobs", "peak RSS added by a 1 GiB all_reduce", measures, unit="B", rounds=1)


def test_memory_of_a_shared_array(race):
    def added():
        dist.barrier()
        before = memory("Pss", "smaps_rollup")
        array = dist.share(np.ones(GIB // 8) if dist.get_rank() == 0 else None)
        assert array.sum() == GIB // 8
        dist.barrier()
        growth = memory("Pss", "smaps_rollup") - before
        dist.barrier()
        return growth

    measures = {"zmqdist": lambda: sum(dist.launch(added, 4))}
    race("jobs", "summed PSS added when 4 ranks read a shared 1 GiB", measures, unit="B", rounds=1)


@pytest.mark.parametrize("size", [1280 * MIB])
def test_growth_with_size(race, size):
    def per_gib():
        array = np.full(size // 4, 0, np.float32)
        return per_call(partial(dist.all_reduce, array), 3) * GIB / size

    row = f"all_reduce {format_bytes(size)}, for each GiB"
    race("jobs", row, {"zmqdist": lambda: max(dist.launch(per_gib, 2))}, rounds=3)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_half_precision(race, dtype):
    def measure():
        import ml_dtypes  # noqa: F401 (teaches numpy the name bfloat16)

        return per_call(partial(dist.all_reduce, np.full(MIB // 4, 0, "f4").view(dtype)), 1000)

    race(
        "jobs",
        f"all_reduce 1 MiB of {dtype}",
        {"zmqdist": lambda: max(dist.launch(measure, 2))},
        rounds=3,
    )


@pytest.mark.parametrize("size", [8, MIB])
def test_32_ranks(race, size):
    def measure():
        array = np.ones(size // 4, np.float32)
        dist.all_reduce(array)
        assert array[-1] == 32
        array[:] = 0
        return per_call(partial(dist.all_reduce, array), 100)

    row = f"all_reduce {format_bytes(size)} among 32 ranks"
    race("jobs", row, {"zmqdist": lambda: max(dist.launch(measure, 32))}, rounds=1)


@pytest.mark.parametrize(("pause", "repeats"), [(3, 1), (0.005, 400)])
@pytest.mark.parametrize("operation", ["barrier", "recv"])
def test_cpu_while_waiting(race, operation, pause, repeats):
    def share_of_a_core():
        array, sleeper = np.zeros(1), dist.get_rank() == 0
        message = partial(dist.send, array, 1) if sleeper else partial(dist.recv, array, 0)
        start, used = time.perf_counter(), time.process_time()
        for _ in range(repeats):
            time.sleep(pause * sleeper)
            dist.barrier() if operation == "barrier" else message()
        return (time.process_time() - used) / (time.perf_counter() - start)

    row = f"share of a core in {operation}, with a peer that comes every {pause:g} s"
    race("jobs", row, {"zmqdist": lambda: dist.launch(share_of_a_core, 2)[1]}, unit="%", rounds=1)


@pytest.mark.parametrize("operation", ["all_reduce", "recv"])
def test_time_to_notice_a_death(race, operation):
    def noticed_after():
        """The victim is a child of the rank, so that the job itself ends well."""
        store = f"/tmp/zmqdist-bench-{os.getpid()}"
        reader, writer = os.pipe()
        victim = os.fork()
        group = dist.ProcessGroup(dist.FileStore(store), int(victim == 0), 2)
        if not victim:
            time.sleep(0.1 + 0.05 * np.random.default_rng().random())
            os.write(writer, repr(time.monotonic()).encode())
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(dist.PeerFailedError):
            dist.recv(np.ones(1), 1, group) if operation == "recv" else dist.all_reduce(
                np.ones(1), group=group
            )
        return time.monotonic() - float(os.read(reader, 100))

    measures = {"zmqdist": lambda: max(dist.launch(noticed_after, 1)[0] for _ in range(10))}
    race("jobs", f"SIGKILL to PeerFailedError in {operation}, worst of 10", measures, rounds=1)


def test_a_warm_run(race):
    with dist.start(2) as ranks:
        measure = partial(per_call, lambda: ranks.run(lambda: dist.get_rank()), 200)
        race("jobs", "Ranks.run of a small function", {"zmqdist": measure})
