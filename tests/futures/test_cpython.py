"""CPython's own tests of `ProcessPoolExecutor`, from Debian's packages."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.cpython, pytest.mark.timeout(900)]


def test_the_tests_that_use_public_names_pass(tmp_path):
    packages = ["libpython3.11-testsuite", "libpython3.11-stdlib"]
    subprocess.run(["apt-get", "download", *packages], cwd=tmp_path, check=True)
    for package in tmp_path.glob("*.deb"):
        subprocess.run(["dpkg", "-x", package, "files"], cwd=tmp_path, check=True)
    (tmp_path / "files/usr/lib/python3.11/test").rename(tmp_path / "test")
    runner = Path(__file__).with_name("cpython_runner.py")
    assert subprocess.run([sys.executable, runner], cwd=tmp_path).returncode == 0
