"""What the variables and names of ordinary machines mean."""

import os
import socket
import subprocess
import sys

import pytest

import zmqdist as dist
from tests.namespaces import LINK_SECOND_HOST
from zmqdist.rendezvous.environment import find_launcher
from zmqdist.wire import endpoint as endpoints

SLURM = {"SLURM_PROCID": "0", "SLURM_NTASKS": "4", "SLURM_JOB_ID": "7"}
PTY = SLURM | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PTY_PORT": "40000"}


@pytest.mark.parametrize(
    "variables",
    [
        {"MASTER_ADDR": "node7"},
        {"MASTER_PORT": "29500"},
        {"MASTER_ADDR": "localhost", "MASTER_PORT": "29500"},
        SLURM | {"SLURM_STEP_ID": "-5", "ENVIRONMENT": "BATCH", "MASTER_ADDR": "node7"},
        SLURM | {"SLURM_STEP_ID": "4294967290"},  # the shell of salloc
        PTY,
    ],
)
def test_a_process_that_nothing_has_given_a_rank_is_the_only_one(folder, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    dist.init_process_group(timeout=1)
    found = dist.get_rank(), dist.get_world_size()
    dist.destroy_process_group()
    assert found == (0, 1)


@pytest.mark.parametrize(
    ("task", "size"), [("this process", 4), ("a wrapper", 4), ("a shell at a terminal", None)]
)
def test_under_a_pty_only_what_a_shell_starts_is_alone(monkeypatch, task, size):
    """`srun --pty python` is a whole job, and so is an `srun` from the shell of `srun --pty`."""
    ours, theirs = os.openpty()
    stdin = theirs if "terminal" in task else subprocess.DEVNULL
    with subprocess.Popen(["sleep", "100"], stdin=stdin, start_new_session=True) as other:
        try:
            pid = os.getpid() if task == "this process" else other.pid
            for name, value in (PTY | {"SLURM_TASK_PID": str(pid)}).items():
                monkeypatch.setenv(name, value)
            assert getattr(find_launcher(), "size", None) == size
        finally:
            other.kill()
            os.close(ours)
            os.close(theirs)


@pytest.mark.parametrize(
    ("name", "address", "listens_on"),
    [
        ("node7", "127.0.1.1", "0.0.0.0"),
        ("Node7.example.org", "127.0.0.1", "0.0.0.0"),
        ("node7", "10.1.2.3", "10.1.2.3"),
        ("127.0.1.1", "127.0.1.1", "127.0.1.1"),
        ("localhost.localdomain", "127.0.0.1", "127.0.0.1"),
        ("private", "127.0.0.2", "127.0.0.2"),
    ],
)
def test_only_the_hosts_own_name_on_loopback_means_every_address(
    monkeypatch, name, address, listens_on
):
    found = [(socket.AF_INET, 0, 0, "", (address, 0))]
    monkeypatch.setattr(socket, "gethostname", lambda: "node7")
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
    assert endpoints.tcp(name, 5, listening=True) == f"tcp://{listens_on}:5"
    assert endpoints.tcp(name, 5) == f"tcp://{address}:5"


# Runs in new namespaces, whose only link leads to the second host's.
TWO_HOSTS = f"""{LINK_SECOND_HOST}
host='ip link set lo up; ip address add 10.77.0.$0/24 dev eth0; ip link set eth0 up
hostname node$0; echo "$1 node1" > /run/hosts$0; mount --bind /run/hosts$0 /etc/hosts
RANK=$(($0 - 1)) exec "$PYTHON" -c "$CODE"'
ip netns exec second unshare --mount --uts sh -ec "$host" 2 10.77.0.1 &
unshare --mount --uts sh -ec "$host" 1 127.0.1.1
wait $!
"""
MEET = """
import os, zmqdist as dist
from zmqdist.rendezvous.init_method import resolve_init_method

stores = [resolve_init_method(url, None, -1, -1, 20).store for url in ("env://", "tcp://node1:2")]
for store in [*stores, dist.TCPStore("node1", 3, is_master=os.environ["RANK"] == "0", timeout=20)]:
    store.barrier("met", 2)
os.write(1, b"met\\n")
"""


@pytest.mark.slow
def test_other_hosts_reach_a_master_whose_own_name_resolves_to_loopback(folder):
    isolate = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if subprocess.run([*isolate, "ip", "link"], capture_output=True).returncode:
        pytest.skip("needs ip, and the right to make namespaces")
    env = {"PYTHON": sys.executable, "CODE": MEET, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}
    env |= {"MASTER_ADDR": "node1", "MASTER_PORT": "1"}
    done = subprocess.run(
        [*isolate, "sh", "-c", TWO_HOSTS], env=os.environ | env, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, "met\nmet\n"), done.stderr
