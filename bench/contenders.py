"""Starts each library's ranks once, and has them take turns."""

import os
import subprocess
import sys
import tempfile
import venv
from multiprocessing.connection import Listener
from pathlib import Path

WORKER = Path(__file__).with_name("worker.py")
PEERS = Path(os.environ.get("BENCH_PEERS", ".tox/peers")).resolve()
MPIS = {"Open MPI": "openmpi", "MPICH": "mpich"}
LIBRARIES = {  # as worker.py calls them
    "zmqdist": "numpy",
    "zmq transport": "numpy",
    "copy": "numpy",
    "dist.empty": "shared",
    "tensors": "tensors",
    "torch.distributed": "zmqdist",
    "gloo": "gloo",
    "DeepSpeed": "deepspeed",
    **dict.fromkeys(MPIS, "mpi"),
}
DEEPSPEED_NEEDS = [
    "einops",
    "hjson",
    "msgpack",
    "ninja",
    "psutil",
    "py-cpuinfo",
    "pydantic",
    "tqdm",
]
BATCH_SECONDS = 0.03


def mpi_command(name, ranks):
    """Both MPIs install under the same file names, so each gets an environment of its own."""
    home = PEERS / MPIS[name]
    if not (home / "bin/mpiexec").exists():
        venv.create(home, with_pip=True)
        subprocess.run(
            [home / "bin/pip", "install", "-q", MPIS[name], "mpi4py", "numba-mpi"], check=True
        )
    options = []
    if name == "Open MPI":
        options = ["--allow-run-as-root"] if os.geteuid() == 0 else []
        if ranks > len(os.sched_getaffinity(0)):  # makes it yield while it waits
            options += ["--oversubscribe", "--bind-to", "none"]
    return [home / "bin/mpiexec", *options, "-n", str(ranks), home / "bin/python"]


def deepspeed_settings():
    """It is installed apart, and uses this environment's torch to compile its kernels."""
    home = PEERS / "deepspeed"
    if not (home / "deepspeed").exists():
        install = [sys.executable, "-m", "pip", "install", "-q", "--target", home]
        subprocess.run([*install, *DEEPSPEED_NEEDS], check=True)
        subprocess.run([*install, "--no-deps", "deepspeed==0.20.4"], check=True)
    return {
        "PYTHONPATH": str(home),
        "PATH": f"{home}/bin{os.pathsep}{os.environ['PATH']}",
        "TORCH_EXTENSIONS_DIR": str(home / "kernels"),
        "DS_ACCELERATOR": "cpu",
        "LOCAL_SIZE": "2",
    }


def zmqdist_command(ranks):
    return [Path(sys.executable).with_name("zmqdist"), "run", "-n", str(ranks)]


def environment(**more):
    return os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | more


class Contender:
    """The ranks of one of `LIBRARIES`. "copy" is a plain copy, which is the floor."""

    def __init__(self, name, ranks):
        launcher = mpi_command(name, ranks) if name in MPIS else zmqdist_command(ranks)
        settings = {"ZMQDIST_SHM_THRESHOLD": "1 TiB"} if name == "zmq transport" else {}
        settings |= deepspeed_settings() if name == "DeepSpeed" else {}
        with tempfile.TemporaryDirectory() as folder, Listener(f"{folder}/s", backlog=64) as door:
            command = [*launcher, WORKER, LIBRARIES[name], door.address]
            self._job = subprocess.Popen(
                command, env=environment(**settings), stdin=subprocess.DEVNULL
            )
            self._ranks = [door.accept() for _ in range(ranks)]
        self._repeats = 1

    def prepare(self, operation, size):
        """Check the result, warm up, and find how many calls make a batch."""
        self._order("prepare", operation, size)
        self._repeats = 1
        for _ in range(3):
            self._repeats = max(1, min(50_000, int(BATCH_SECONDS / self.measure())))

    def measure(self):
        """Seconds for each call of a batch, on the slowest rank."""
        return max(self._order("measure", self._repeats))

    def measure_on_fresh_data(self):
        return max(self._order("measure on fresh data", self._repeats))

    def close(self):
        for rank in self._ranks:
            rank.send(None)
            rank.close()
        self._job.wait(30)

    def _order(self, *order):
        for rank in self._ranks:
            rank.send(order)
        return [rank.recv() for rank in self._ranks]
