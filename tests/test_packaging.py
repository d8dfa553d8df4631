"""Each way to install gives a package that works away from the checkout."""

import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BUILT = (".*", "build", "*.egg-info", "*.so", "__pycache__")
pytestmark = [pytest.mark.packaging, pytest.mark.timeout(600)]

USER_SCRIPT = """
import numpy as np
import zmqdist as dist
from zmqdist import rpc

def work(scale: float) -> float:
    array = np.full(3, scale)
    handle = dist.all_reduce(array, op=dist.ReduceOp.MAX, async_op=True)
    assert handle is not None and handle.wait()
    length: int = rpc.rpc_sync(0, len, ("abc",))
    return float(array[0]) + length + dist.get_rank()

results: list[float] = dist.launch(work, 2, args=(1.0,))
wrong: str = dist.get_world_size()  # type: ignore[assignment]
"""


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_the_example_runs_and_a_users_script_type_checks(tmp_path, source):
    if source == "git":
        target = f"git+{ROOT.as_uri()}"
    else:  # with no flag, `build` makes the wheel from the sdist
        only = ["--sdist"] if source == "sdist" else []
        # A build writes into its source, which another tox environment may be building too.
        copy = shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(*BUILT))
        run(sys.executable, "-m", "build", *only, "--outdir", tmp_path, copy, cwd=tmp_path)
        (target,) = tmp_path.glob("*.whl" if source == "wheel" else "*.tar.gz")
    home = tmp_path / "café and spaces"
    venv.create(home, with_pip=True)
    python = home / "bin/python"
    run(python, "-m", "pip", "install", "--no-compile", target, "scikit-learn", "mypy", cwd=home)

    printed = run(home / "bin/zmqdist", "run", "-n", "4", ROOT / "examples/kmeans.py", cwd=home)
    assert "1797 points on 4 ranks" in printed
    (home / "script.py").write_text(USER_SCRIPT)
    run(python, "-m", "mypy", "--strict", "script.py", cwd=home)
