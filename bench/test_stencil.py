"""A step of examples/heat.py, beside the same program on mpi4py."""

import re
import subprocess
from functools import partial
from pathlib import Path

import pytest

from bench.contenders import MPIS, environment, mpi_command, zmqdist_command

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("size", "steps", "ranks"), [(32, 3000, 2), (128, 1500, 2), (128, 1000, 4)]
)
def test_heat(race, size, steps, ranks):
    results = set()

    def measure(*command):
        printed = subprocess.check_output(list(map(str, command)), env=environment(), text=True)
        result, seconds = re.search(r"(mean .*), (\S+) s a step", printed).groups()
        results.add(result)
        return float(seconds)

    ours = ROOT / "examples/heat.py", "--size", size, "--steps", steps
    measures = {"zmqdist": partial(measure, *zmqdist_command(ranks), *ours)}
    for name in MPIS if ranks == 2 else ["Open MPI"]:  # MPICH never yields a shared core
        theirs = ROOT / "bench/heat_mpi.py", size, steps
        measures[name] = partial(measure, *mpi_command(name, ranks), *theirs)
    race("stencil", f"{size} x {size} points, {ranks} ranks", measures, rounds=21)
    assert len(results) == 1, results
