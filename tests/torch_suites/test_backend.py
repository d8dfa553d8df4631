"""PyTorch's own backend suite, as it is written for gloo, run with ZMQDIST_REPLACE_GLOO."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.torch_suites

# Each test that fails, with a part of its error. docs/migrating.md explains the differences.
DIFFERENCES = {
    # DistributedDataParallel's log has the backend's real name.
    "test_ddp_logging_data_cpu": "'zmqdist' != 'gloo'",
    # Every waiting rank names the missing ones. In gloo only rank 0 does, and the rest blame it.
    "test_monitored_barrier_failure_order": "Rank 2 failed to pass monitoredBarrier",
    "test_monitored_barrier_gloo": "Rank 1 failed to pass monitoredBarrier",
    # A timeout of zero means no limit, as it does in every other call.
    "test_monitored_barrier_gloo_rank_0_timeout": "left the group",
}


@pytest.mark.timeout(1800)
def test_only_the_known_differences_fail(tmp_path):
    output = tmp_path / "outcomes.json"
    command = [sys.executable, "-m", "tests.torch_suites.backend_runner", "gloo", output]
    env = os.environ | {"ZMQDIST_REPLACE_GLOO": "1", "TMPDIR": str(tmp_path)}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=1700)
    assert done.returncode == 0, done.stderr[-5000:]

    outcomes = json.loads(output.read_text())
    passed = [name for name, (outcome, _) in outcomes.items() if outcome == "passed"]
    failed = {name: error for name, (outcome, error) in outcomes.items() if outcome == "failed"}
    print(f"{len(passed)} of {len(passed) + len(failed)} tests of the backend suite passed")
    assert {name: error for name, error in failed.items() if name not in DIFFERENCES} == {}
    for name, part in DIFFERENCES.items():
        assert part in failed.get(name, ""), name
    assert len(passed) >= 108
