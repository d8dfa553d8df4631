"""Tensor-parallel inference's all_reduce, of bfloat16, beside DeepSpeed's and oneCCL's."""

import platform
import re
import subprocess
import venv
from functools import partial
from pathlib import Path

import pytest

from bench.contenders import PEERS, environment
from zmqdist.base.units import KIB, MIB, format_bytes

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="oneCCL is for x86-64")

HOME = PEERS / "oneccl"
PACKAGES = ["oneccl==2021.15.2", "oneccl-devel==2021.15.2", "impi-devel==2021.15.0"]
SETTINGS = {
    "LD_LIBRARY_PATH": str(HOME / "lib"),
    "I_MPI_ROOT": str(HOME),
    "CCL_ROOT": str(HOME),
    "I_MPI_FABRICS": "shm",
    "I_MPI_HYDRA_IFACE": "lo",
    "CCL_KVS_MODE": "mpi",
    "CCL_KVS_IFACE": "lo",
    "CCL_WORKER_OFFLOAD": "0",  # or each rank has a second busy thread, which is far slower here
}


@pytest.fixture(scope="module")
def oneccl():
    if not (HOME / "bin/mpiexec").exists():
        venv.create(HOME, with_pip=True)
        subprocess.run([HOME / "bin/pip", "install", "-q", *PACKAGES], check=True)
    source, program = Path(__file__).with_name("oneccl.cpp"), HOME / "bin/time-oneccl"
    paths = [f"-I{HOME}/include", f"-L{HOME}/lib", f"-Wl,-rpath,{HOME}/lib"]
    libraries = ["-l:libccl.so.1", "-lmpi"]
    subprocess.run(["g++", "-O2", source, *paths, *libraries, "-o", program], check=True)
    launcher = [HOME / "bin/mpiexec", "-launcher", "fork", "-localhost", "127.0.0.1", "-n", "2"]

    def seconds(size):
        command = [*launcher, program, str(size)]
        printed = subprocess.check_output(command, env=environment(**SETTINGS), text=True)
        return float(re.search(r"seconds (\S+)", printed)[1])

    return seconds


@pytest.mark.parametrize("size", [8 * KIB, 64 * KIB, MIB, 8 * MIB])
def test_bfloat16(race, contender, oneccl, size):
    contenders = {"zmqdist": contender("tensors", 2)}
    if "avx512bw" in Path("/proc/cpuinfo").read_text():  # which DeepSpeed's kernels need
        contenders["DeepSpeed"] = contender("DeepSpeed", 2)
    for each in contenders.values():
        each.prepare("bfloat16", size)
    measures = {name: each.measure for name, each in contenders.items()}
    measures["oneCCL"] = partial(oneccl, size)
    race("bfloat16", f"all_reduce {format_bytes(size)}", measures)
