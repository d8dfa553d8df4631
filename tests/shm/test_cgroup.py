"""Limits of control groups, read from a tree laid out as the kernel's."""

import math

import pytest

import shm
from shm import cgroup
from zmqdist.host import machine

MIB = 2**20
SECOND_VERSION = {
    "memberships": "0::/jobs/ours\n",
    "jobs/cpu.max": "150000 100000\n",
    "jobs/memory.max": f"{100 * MIB}\n",
    "jobs/memory.current": f"{99 * MIB}\n",
    "jobs/memory.stat": f"anon 5\nactive_file {MIB}\ninactive_file {2 * MIB}\n",
    "jobs/ours/cpu.max": "max 100000\n",
    "jobs/ours/memory.max": "max\n",
}
FIRST_VERSION = {
    "memberships": "4:memory:/docker/1\n3:cpu,cpuacct:/docker/1\n",
    "cpu,cpuacct/cpu.cfs_quota_us": "150000\n",
    "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
    "memory/memory.limit_in_bytes": f"{100 * MIB}\n",
    "memory/memory.usage_in_bytes": f"{99 * MIB}\n",
    "memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {3 * MIB}\n",
}


@pytest.fixture
def lay_out(tmp_path, monkeypatch):
    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(cgroup, "_ROOT", str(tmp_path))
    monkeypatch.setattr(cgroup, "_MEMBERSHIPS", str(tmp_path / "memberships"))
    monkeypatch.setattr(machine, "usable_cores", lambda: list(range(64)))
    cgroup._folders.cache_clear()
    yield write
    cgroup._folders.cache_clear()


@pytest.mark.parametrize("files", [SECOND_VERSION, FIRST_VERSION])
def test_a_quota_and_a_memory_limit_both_count(lay_out, files):
    lay_out(files)
    assert (machine.core_count(), shm.free_bytes()) == (2, 4 * MIB)
    with pytest.raises(OSError, match="memory limit"):
        shm.Segment.create(5 * MIB)


def test_without_control_groups_there_is_no_limit(lay_out):
    assert (machine.core_count(), cgroup.free_memory()) == (64, math.inf)
