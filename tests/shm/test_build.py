"""Building the C core, and importing a checkout in which it has not been built."""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

import shm

SOURCE = Path(__file__).parents[2] / "shm"


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.skipif(np.__version__.startswith("1."), reason="the build uses numpy 2's headers")
@pytest.mark.slow
def test_the_core_compiles_without_a_warning(tmp_path):
    flags = ["-std=gnu11", "-O0", "-fPIC", "-Wall", "-Wextra", "-Werror"]
    folders = [SOURCE / "csrc", sysconfig.get_path("include"), np.get_include()]
    sources = sorted(SOURCE.glob("csrc/*/*.c"))
    command = ["cc", *flags, *(f"-I{folder}" for folder in folders), "-shared", *sources]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert sources and (tmp_path / "a.out").exists()


@pytest.fixture
def import_from_checkout(tmp_path):
    """Runs in an unbuilt checkout, where only posix_ipc and the given folders are installed."""
    checkout, installed = tmp_path / "checkout", tmp_path / "installed"
    shutil.copytree(SOURCE, checkout / "shm", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    installed.mkdir()
    dependency = Path(importlib.util.find_spec("posix_ipc").origin)
    dependency = dependency.parent if dependency.name == "__init__.py" else dependency
    (installed / dependency.name).symlink_to(dependency)

    def run(*folders):
        code = "import shm; print(shm.__file__, shm.MAX_RANKS)"
        path = os.pathsep.join(map(str, [installed, *folders]))
        return subprocess.run(
            [sys.executable, "-S", "-c", code],
            cwd=checkout,
            env=os.environ | {"PYTHONPATH": path},
            capture_output=True,
            text=True,
        )

    return run


def test_an_unbuilt_checkout_borrows_the_installed_core(import_from_checkout, tmp_path):
    done = import_from_checkout(Path(shm._core.__file__).parents[1])
    assert (done.stdout, done.stderr) == (f"{tmp_path}/checkout/shm/__init__.py 512\n", "")


def test_with_nothing_installed_it_says_what_to_run(import_from_checkout, tmp_path):
    last_line = import_from_checkout().stderr.splitlines()[-1]
    assert last_line.startswith("ImportError")
    assert last_line.endswith(f"run 'pip install -e .' in {tmp_path}/checkout")
