"""How a job grows with its ranks: its start, its memory, and the cache lines of a call."""

import subprocess
import time
from pathlib import Path

import pytest

import shm
import zmqdist as dist
from bench.memory import memory
from zmqdist.base.units import GIB, KIB, format_bytes
from zmqdist.transports import tuning

CORE = Path(__file__).parents[1] / "shm/csrc"


@pytest.fixture(scope="module", params=[64, 512])
def job(request):
    """Its size, its seconds to start, and its shared and whole memory after some messages."""
    size = request.param

    def pass_round_a_ring():
        rank = dist.get_rank()
        dist.send_value(rank, (rank + 1) % size)
        assert dist.all_reduce_value(dist.recv_value()) == sum(range(size))

    free, start = shm.free_bytes(), time.perf_counter()
    with dist.start(size) as ranks:
        seconds = time.perf_counter() - start
        ranks.run(pass_round_a_ring)
        whole = sum(ranks.run(memory, "Pss", "smaps_rollup"))
        return size, seconds, free - shm.free_bytes(), whole


def test_start(race, job):
    size, seconds, _, _ = job
    race("scale", f"start, for each of {size} ranks", {"zmqdist": lambda: seconds / size}, rounds=1)


def test_shared_memory(race, job):
    size, _, shared, _ = job
    row = f"shared memory, for each of {size} ranks"
    race("scale", row, {"zmqdist": lambda: shared / size}, unit="B", rounds=1)


def test_whole_memory(race, job):
    size, _, _, whole = job
    race("scale", f"summed PSS of {size} ranks", {"zmqdist": lambda: whole}, unit="B", rounds=1)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("lines") / "lines"
    sources = [file for part in ("core", "engine", "kernels") for file in (CORE / part).glob("*.c")]
    hooks = ["-fsanitize=kernel-address", "--param=asan-instrumentation-with-call-threshold=0"]
    hooks += ["-fno-builtin", "-U_FORTIFY_SOURCE", "-Dmemcpy=counted_memcpy"]
    main = Path(__file__).with_name("lines.c")
    subprocess.run(["gcc", "-O1", *hooks, f"-I{CORE}", main, *sources, "-o", path], check=True)
    return path


@pytest.mark.parametrize("ranks", [64, 512])
@pytest.mark.parametrize(
    ("operation", "size"),
    [("barrier", 0), ("all_reduce", 4 * KIB)],
)
def test_cache_lines(race, program, operation, size, ranks):
    sizes = tuning.sizes_for(ranks, 0, tuning.budget_for(ranks, 0, 16 * GIB))

    def count(slice_from, fan_in):
        arguments = operation, size, ranks, sizes.mailbox, sizes.slot, slice_from, fan_in
        return map(float, subprocess.check_output([program, *map(str, arguments)]).split())

    mean, most = count(sizes.slice_from, sizes.fan_in)
    flat, _ = count(sizes.slice_from, 0)
    counts = {"zmqdist": mean, "busiest rank": most, "without the tree": flat}
    row = f"{operation} {format_bytes(size)}" if size else operation
    measures = {name: lambda lines=lines: lines for name, lines in counts.items()}
    race("lines", f"{row}, {ranks} ranks", measures, unit="count", rounds=1)
