import os
import resource
import shutil
import signal
import subprocess

import pytest

from tests.failures.sandbox import state_of
from tests.polling import eventually
from zmqdist.host.process import Process


def test_a_stopped_process_is_alive_and_a_zombie_is_dead(box):
    """Its name looks like the fields of a dead process."""
    child = box.start("-c", "open('/proc/self/comm', 'wb', 0).write(b'a) Z 1'); input()", stdin=-1)
    process = Process.of(child.pid)
    eventually(lambda: "a) Z" in os.fsdecode(_name(child.pid)))
    child.send_signal(signal.SIGSTOP)
    eventually(lambda: state_of(child.pid) == "T")
    assert not process.is_dead()
    child.kill()
    os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
    assert process.is_dead()
    child.wait()
    assert process.is_dead()


def _name(pid):
    with open(f"/proc/{pid}/comm", "rb") as file:
        return file.read()


def test_a_new_process_with_the_same_id_does_not_revive_the_old_one():
    me = Process.current()
    assert not me.is_dead()
    assert me._replace(started=me.started - 1).is_dead()


def test_a_process_that_cannot_be_seen_is_not_called_dead():
    me = Process.current()
    assert not Process(me.pid, me.started - 1, "another host").is_dead()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        dead = me.is_dead()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert not dead


def test_a_pid_namespace_with_its_parents_proc_takes_nobody_for_dead(box):
    prefix = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("needs the right to make namespaces")
    script = box.write(
        """
        dist.init_process_group()
        time.sleep(0.3 * RANK)
        dist.barrier()
        if RANK:
            os._exit(0)
        try:
            dist.barrier()
        except dist.PeerFailedError as error:
            print(error.ranks)
        """,
        zmqdist=True,
    )
    result = box.job(2, script, prefix=prefix)
    assert (result.returncode, result.stdout) == (0, "[0] [1]\n"), result.stderr
