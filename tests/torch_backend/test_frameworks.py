"""Hugging Face, Inductor and Lightning compute on the backend what they compute on gloo."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(900)]

SCRIPT = Path(__file__).with_name("frameworks_script.py")
LAUNCHER = ["-m", "zmqdist", "run", "-n", "2"]


def run(framework, folder, replace_gloo):
    """Each rank's report. Lightning starts its own ranks."""
    folder.mkdir()
    launcher = [] if framework.startswith("lightning") else LAUNCHER
    env = os.environ | {
        "ZMQDIST_REPLACE_GLOO": str(int(replace_gloo)),
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
    }
    command = [sys.executable, *launcher, SCRIPT, framework, folder]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def assert_same(ours, gloos):
    assert ours[0]["weights"] == ours[1]["weights"]
    for our, gloo in zip(ours, gloos, strict=True):
        assert (our["is_ours"], gloo["is_ours"], our["size"]) == (True, False, 2)
        assert our["numbers"] and our["numbers"] == pytest.approx(gloo["numbers"], abs=1e-6)
        assert our["weights"] == pytest.approx(gloo["weights"], abs=1e-6)


@pytest.mark.parametrize("framework", ["accelerate", "trainer", "tensor_parallel", "inductor"])
def test_with_the_switch(tmp_path, framework):
    assert_same(run(framework, tmp_path / "ours", True), run(framework, tmp_path / "gloo", False))


def test_lightning_with_the_switch_and_with_the_backends_name(tmp_path):
    gloos = run("lightning", tmp_path / "gloo", False)
    assert_same(run("lightning", tmp_path / "switch", True), gloos)
    assert_same(run("lightning_by_name", tmp_path / "name", False), gloos)
