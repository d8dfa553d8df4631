"""The manual's programs, and the promised types, pass mypy and pyright."""

import subprocess
import sys

import pytest

from tests.jobs import needs
from tests.test_docs import ROOT, SAMPLES

pytestmark = [needs("mypy", "pyright", "torch"), pytest.mark.timeout(600)]

PROMISES = """
import numpy as np
from typing_extensions import assert_type

import zmqdist as dist
from zmqdist import rpc
from zmqdist.futures import ProcessPoolExecutor


def double(n: int) -> int:
    return 2 * n


x, number = np.ones(2), int("1")
assert_type(dist.all_reduce(x, "max", async_op=True), dist.Work)
assert_type(dist.all_gather(np.ones((2, 2)), x, async_op=True), dist.Work)
assert_type(dist.barrier(async_op=number > 0), dist.Work | None)
assert_type([dist.isend(x, 1), dist.irecv(x)], list[dist.Work])
assert_type(dist.probe().source, int)
assert_type(dist.launch(double, 2, [1]), list[int])
assert_type(dist.start(2).run(double, 1), list[int])
assert_type(rpc.rpc_sync(1, double, (1,)), int)
assert_type(dist.broadcast_value(number if number else None), int)
assert_type(dist.all_reduce_value(number), int)
assert_type(dist.all_gather_values(number), list[int])
assert_type(dist.scatter_values([number]), int)
assert_type(ProcessPoolExecutor().submit(double, 1).result(), int)
"""
WRONG = "import zmqdist as dist\ndist.probe(timeout=0).source\n"
# With the project's own settings, mypy need not read torch again. Programs need no annotations.
LENIENT = (
    "# mypy: allow-untyped-defs, allow-untyped-calls, allow-any-generics, no-warn-return-any\n"
)
CHECKERS = {"mypy": ["mypy"], "pyright": ["pyright", "--pythonpath", sys.executable]}


@pytest.mark.parametrize("checker", CHECKERS)
def test_only_the_wrong_program_is_refused(tmp_path, checker):
    programs = {sample.id.replace("-", "_"): sample.values[0] for sample in SAMPLES}
    for name, code in (programs | {"promises": PROMISES, "wrong": WRONG}).items():
        (tmp_path / f"{name}.py").write_text(LENIENT + code)
    command = [sys.executable, "-m", *CHECKERS[checker], *tmp_path.glob("*.py")]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    errors = [line for line in done.stdout.splitlines() if " error: " in line]
    assert len(errors) == 1 and "wrong.py:3" in errors[0], done.stdout + done.stderr
