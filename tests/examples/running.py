import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(name, *arguments, ranks=4, options=(), check=True):
    command = [sys.executable, "-m", "zmqdist", "run", "-n", str(ranks), *options]
    done = subprocess.run(
        [*command, EXAMPLES / name, *arguments], capture_output=True, text=True, timeout=100
    )
    assert not check or done.returncode == 0, done.stderr
    return done
