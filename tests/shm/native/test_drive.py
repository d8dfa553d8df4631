"""Builds drive.c with the core and runs it: plainly, under sanitizers, and for aarch64."""

import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
CORE = HERE.parents[2] / "shm" / "csrc"
PARTS = ("core", "engine", "kernels")
FLAGS = ("-std=gnu11", "-g", "-Wall", "-Wextra", "-Werror", "-ffp-contract=off", "-pthread")
ADDRESS = ("-O2", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")
# TSan does not model fences. They only order the doorbells, which the models cover.
THREAD = ("-O2", "-fsanitize=thread", "-Wno-unknown-warning-option", "-Wno-tsan")


def drive(folder, calls, flags, compiler="cc", runner=(), core=CORE):
    program = folder / "drive"
    sources = [*HERE.glob("*.c"), *(file for part in PARTS for file in (core / part).glob("*.c"))]
    subprocess.run([compiler, *FLAGS, *flags, f"-I{core}", *sources, "-o", program], check=True)
    return subprocess.run([*runner, program, str(calls)], capture_output=True, text=True)


def assert_passed(done):
    assert (done.returncode, done.stderr) == (0, "")
    assert int(done.stdout) > 0, "no rank ever slept"


def core_with(folder, file, right, wrong):
    core = shutil.copytree(CORE, folder / "core")
    text = (core / file).read_text()
    assert right in text
    (core / file).write_text(text.replace(right, wrong))
    return core


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_threads_get_right_results_from_the_core(tmp_path):
    assert_passed(drive(tmp_path, 300, ["-O0"]))


@pytest.mark.sanitizers
@pytest.mark.parametrize("flags", [ADDRESS, THREAD], ids=["asan-ubsan", "tsan"])
def test_the_sanitizers_find_nothing(tmp_path, flags):
    assert_passed(drive(tmp_path, 5000, flags))


@pytest.mark.sanitizers
@pytest.mark.parametrize("file", ["core/control.c", "core/ring.c"])
def test_tsan_finds_a_release_that_was_taken_out(tmp_path, file):
    core = core_with(tmp_path, file, "memory_order_release", "memory_order_relaxed")
    runner = ["env", "TSAN_OPTIONS=halt_on_error=1"]
    assert "data race" in drive(tmp_path, 100, THREAD, runner=runner, core=core).stderr


@pytest.mark.sanitizers
@pytest.mark.parametrize(
    ("file", "ring"),
    [
        ("core/control.c", "        wake_round_sleepers(c);"),
        ("engine/sends.c", "doorbell_ring(doorbell_of(&e->control, to));"),
    ],
)
def test_the_driver_notices_a_doorbell_that_is_not_rung(tmp_path, file, ring):
    core = core_with(tmp_path, file, ring, "{}")
    flags = ["-O1", "-Wno-unused-function"]
    assert "TIMEOUT_NS" in drive(tmp_path, 600, flags, core=core).stderr


@pytest.mark.cross
def test_the_core_works_on_aarch64(tmp_path):
    flags = ["-O3", "-static"]
    assert_passed(drive(tmp_path, 3000, flags, "aarch64-linux-gnu-gcc", ["qemu-aarch64"]))
