"""However the launcher or a rank ends, no process remains."""

import os
import pty
import shutil
import signal
import sys

import pytest

from tests.failures.sandbox import all_gone, finish, last_words, state_of
from tests.polling import eventually

# Whatever runs the tests may have been started with these ignored.
DEFAULT_SIGNALS = (
    sys.executable,
    "-c",
    "import os, signal, sys\n"
    "for number in (signal.SIGINT, signal.SIGHUP): signal.signal(number, signal.SIG_DFL)\n"
    "os.execv(sys.argv[1], sys.argv[1:])",
)
STUBBORN = """
    import ctypes, subprocess
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    print(os.getpid())
    print((child := subprocess.Popen(["sleep", "100"])).pid)
    while True:
        ctypes.PyDLL(None).sleep(100)  # holds the GIL, as a slow import may
    """


def pids_from(job, count):
    return [int(word) for word in last_words(job, count)]


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_to_end_reaches_every_rank_and_sets_the_status(box, name):
    script = box.write(
        f"""
        def leave(*_):
            os.write(1, b"saved\\n")
            sys.exit(1)
        signal.signal(signal.{name}, leave)
        print(os.getpid())
        while True:
            time.sleep(0.01)
        """
    )
    job = box.start_job(2, script, prefix=DEFAULT_SIGNALS)
    pids = pids_from(job, 2)
    job.send_signal(signal.Signals[name])
    result = finish(job)
    assert sorted(result.stdout.splitlines()) == ["[0] saved", "[1] saved"]
    assert result.returncode == 128 + signal.Signals[name]
    assert "interrupted here" in result.stderr if name == "SIGINT" else result.stderr == ""
    assert all_gone(pids)
    assert box.leftovers() == []


def test_other_signals_pass_through_and_the_job_goes_on(box):
    script = box.write(
        """
        signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"checkpoint\\n"))
        print(os.getpid())
        while not os.path.exists("stop"):
            time.sleep(0.01)
        """
    )
    job = box.start_job(2, script)
    everyone = [job.pid, *pids_from(job, 2)]
    job.send_signal(signal.SIGUSR1)
    assert last_words(job, 2) == ["checkpoint"] * 2
    job.send_signal(signal.SIGTSTP)
    eventually(lambda: all(state_of(pid) == "T" for pid in everyone))
    job.send_signal(signal.SIGCONT)
    (box.folder / "stop").touch()
    assert finish(job).returncode == 0


def test_sigterm_becomes_sigkill_for_ranks_that_ignore_it_or_are_stopped(box):
    job = box.start_job(2, "--shutdown-timeout", " 0.2 s", box.write(STUBBORN))
    pids = pids_from(job, 4)
    os.kill(pids[0], signal.SIGSTOP)
    job.terminate()
    assert finish(job).returncode == 143
    eventually(lambda: all_gone(pids))
    assert box.leftovers() == []


def test_a_failure_ends_a_rank_that_ignores_sigterm(box):
    script = box.write(
        "    if RANK == 0:\n        sys.stdin.read()\n        sys.exit(3)" + STUBBORN
    )
    job = box.start_job(2, script, stdin=-1)
    pids = pids_from(job, 2)
    result = finish(job)
    assert (result.returncode, result.stderr) == (3, "zmqdist: rank 0 exited with code 3\n")
    eventually(lambda: all_gone(pids))


def test_a_killed_launcher_takes_its_ranks_and_their_children_along(box):
    box.write(STUBBORN, "slow.py")
    job = box.start_job(2, box.write("import slow"))
    pids = pids_from(job, 4)
    job.kill()
    eventually(lambda: all_gone(pids), 10)


def test_a_launcher_killed_before_its_ranks_run_any_code_takes_them_along(box):
    box.write(
        """
        if RANK >= 0:
            launcher = os.getppid()
            print(os.getpid(), flush=True)
            while os.getppid() == launcher:
                time.sleep(0.01)
        """,
        "site/sitecustomize.py",
    )
    script = box.write("time.sleep(30)")
    job = box.start_job(2, script, env={"PYTHONPATH": str(box.folder / "site")})
    pids = pids_from(job, 2)
    job.kill()
    eventually(lambda: all_gone(pids), 10)


def test_at_a_terminal_rank_0_can_read_and_ctrl_c_reaches_each_rank_once(box):
    script = box.write(
        """
        signal.signal(signal.SIGINT, lambda *_: os.write(1, b"interrupted\\n"))
        print(input() if RANK == 0 else "typed")
        while not os.path.exists("stop"):
            time.sleep(0.01)
        """
    )
    keyboard, terminal = pty.openpty()
    try:
        prefix = (*DEFAULT_SIGNALS, shutil.which("setsid"), "--ctty")
        job = box.start_job(2, script, stdin=terminal, prefix=prefix)
        os.write(keyboard, b"typed\n")
        assert last_words(job, 2) == ["typed"] * 2
        os.write(keyboard, b"\x03")
        assert last_words(job, 2) == ["interrupted"] * 2
        (box.folder / "stop").touch()
        assert (job.wait(60), job.stdout.read()) == (130, "")
    finally:
        os.close(keyboard)
        os.close(terminal)


def test_ctrl_c_in_launch_ends_the_ranks_and_is_raised(box):
    script = box.write(
        """
        try:
            dist.launch(lambda: (print(os.getpid()), time.sleep(100)), 2)
        except KeyboardInterrupt:
            print("interrupted")
        """,
        zmqdist=True,
    )
    process = box.start(script, prefix=DEFAULT_SIGNALS)
    pids = pids_from(process, 2)
    process.send_signal(signal.SIGINT)
    result = finish(process)
    assert (result.returncode, result.stdout) == (0, "interrupted\n")
    assert all_gone(pids)
    assert box.leftovers() == []


def test_a_rank_handles_signals_with_its_pool_intact_and_may_take_its_time(box):
    script = box.write(
        """
        import multiprocessing

        pool = multiprocessing.get_context("fork").Pool(1)
        worker, heard = pool.apply(os.getpid), []
        for number in (signal.SIGUSR1, signal.SIGTERM):
            signal.signal(number, lambda number, _: heard.append(number))
        print(worker)
        for count in (1, 2):
            while len(heard) < count:
                time.sleep(0.01)
            time.sleep(2.5 if count == 2 else 0.05)  # longer than a failed job's ranks get
            print(pool.apply(os.getpid))
        os._exit(0)
        """
    )
    job = box.start_job(1, script)
    worker = pids_from(job, 1)
    for number in (signal.SIGUSR1, signal.SIGTERM):
        job.send_signal(number)
        assert pids_from(job, 1) == worker
    result = finish(job)
    assert (result.returncode, "waiting for rank 0 to end" in result.stderr) == (143, True)
    eventually(lambda: all_gone(worker))
