import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "examples/task_farm.py"
PRIMES_BELOW_100_000 = 9592


@pytest.mark.parametrize("killed", [[], ["2"], ["1", "2", "3"]])
def test_every_task_is_finished_whoever_dies(killed):
    command = ["run", "-n", "4", "--keep-going", SCRIPT, "--tasks", "20", "--kill", *killed]
    done = subprocess.run(
        [sys.executable, "-m", "zmqdist", *command], capture_output=True, text=True
    )
    assert done.stdout == f"[0] 20 tasks found {PRIMES_BELOW_100_000} primes\n", done.stderr
    assert done.stderr.count("[") == len(killed) and "Traceback" not in done.stderr
