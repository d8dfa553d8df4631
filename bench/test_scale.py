"""How a job grows with its ranks: its start, its shared memory, and the cache lines of a call."""

import shutil
import subprocess
import time
from functools import partial
from pathlib import Path

import pytest

import shm
import zmqdist as dist
from zmqdist.base.units import GIB, KIB, format_bytes
from zmqdist.transports import tuning

CORE = Path(__file__).parents[1] / "shm/csrc"
MARKS, CONTROL_BLOCK = 0x2000000000, 0x2000001000  # as in lines.c


@pytest.fixture(scope="module", params=[16, 64, 256])
def job(request):
    """Its size, the seconds that it took to start, and its shared memory after some messages."""
    size = request.param

    def pass_round_a_ring():
        rank = dist.get_rank()
        dist.send_value(rank, (rank + 1) % size)
        assert dist.all_reduce_value(dist.recv_value()) == sum(range(size))

    free, start = shm.free_bytes(), time.perf_counter()
    with dist.start(size) as ranks:
        seconds = time.perf_counter() - start
        ranks.run(pass_round_a_ring)
        return size, seconds, free - shm.free_bytes()


def test_start(race, job):
    size, seconds, _ = job
    race("scale", f"start, for each of {size} ranks", {"zmqdist": lambda: seconds / size}, rounds=1)


def test_shared_memory(race, job):
    size, _, memory = job
    row = f"shared memory, for each of {size} ranks"
    race("scale", row, {"zmqdist": lambda: memory / size}, unit="B", rounds=1)


def test_a_warm_run(race):
    with dist.start(4) as ranks:

        def measure():
            start = time.perf_counter()
            for _ in range(200):
                ranks.run(lambda: None)
            return (time.perf_counter() - start) / 200

        race("scale", "run() of an empty function on 4 ranks", {"zmqdist": measure})


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("lines") / "lines"
    sources = [file for part in ("core", "engine", "kernels") for file in (CORE / part).glob("*.c")]
    command = ["cc", "-O2", "-pthread", f"-I{CORE}", Path(__file__).with_name("lines.c"), *sources]
    subprocess.run([*command, "-o", path], check=True)
    return path


def lines_for_a_rank(program, operation, size, ranks, with_tree):
    """The mean number of different 64-byte lines of shared memory that a rank reads or writes."""
    sizes = tuning.sizes_for(ranks, 0, tuning.budget_for(ranks, 0, 16 * GIB))
    method = (sizes.slice_from, sizes.fan_in if with_tree else 0)
    arguments = map(str, (operation, size, ranks, sizes.mailbox, sizes.slot, *method))
    trace = ["valgrind", "--tool=lackey", "--trace-mem=yes", "--log-fd=1", program, *arguments]
    touched, rank = set(), None
    with subprocess.Popen(trace, stdout=subprocess.PIPE) as valgrind:
        accesses = subprocess.check_output(["grep", "^ . 20.\\{8\\},"], stdin=valgrind.stdout)
    for access in accesses.splitlines():
        address = int(access[3:].partition(b",")[0], 16)
        if address >= CONTROL_BLOCK:
            touched.add((rank, address // 64))
        elif address >= MARKS:
            rank = address - MARKS
    assert valgrind.returncode == 0 and touched
    return len(touched) / ranks


@pytest.mark.skipif(not shutil.which("valgrind"), reason="needs valgrind")
@pytest.mark.parametrize("ranks", [8, 64, 512])
@pytest.mark.parametrize(
    ("operation", "size"), [("barrier", 0), ("all_reduce", 8), ("all_reduce", 4 * KIB)]
)
def test_cache_lines(race, program, operation, size, ranks):
    count = partial(lines_for_a_rank, program, operation, size, ranks)
    row = f"{operation} {format_bytes(size)}" if size else operation
    measures = {"zmqdist": partial(count, True)}
    if ranks == 64:
        measures["no tree"] = partial(count, False)
    race("lines", f"{row}, {ranks} ranks", measures, unit="count", rounds=1)
