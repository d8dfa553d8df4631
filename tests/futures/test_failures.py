"""Workers that crash or hang, Ctrl-C, and the end of the caller."""

import concurrent.futures
import ctypes
import os
import random
import signal
import time

import numpy as np
import pytest

from tests.failures.sandbox import all_gone, can_mount, finish, with_own_shm
from tests.futures.scripts import output_of, write
from tests.polling import eventually
from zmqdist.futures import BrokenProcessPool, ProcessPoolExecutor


def logged(log, n, fatal=(), how=signal.SIGKILL):
    with open(log, "a") as file:
        file.write(f"{n}\n")
    if n in fatal:
        os.kill(os.getpid(), how) if how else os._exit(3)
    return np.full(50_000, n) if n % 7 == 0 else n


def runs_in(log):
    return sorted(map(int, log.read_text().split()))


@pytest.mark.parametrize(("how", "words"), [(signal.SIGKILL, "by SIGKILL"), (0, "with code 3")])
def test_a_crash_fails_only_its_own_task_and_nothing_runs_twice(pool, tmp_path, how, words):
    fatal = 40, 41, 99
    futures = [pool.submit(logged, tmp_path / "log", n, fatal, how) for n in range(100)]
    for n, future in enumerate(futures):
        if n in fatal:
            assert isinstance(error := future.exception(), BrokenProcessPool)
            assert words in str(error)
        else:
            assert np.all(future.result() == n)
    assert runs_in(tmp_path / "log") == list(range(100))


def test_the_results_before_a_crash_in_the_same_batch_are_kept(one, tmp_path):
    results = one.map(lambda n: logged(tmp_path / "log", n, [30]), range(50), chunksize=50)
    assert all(np.all(next(results) == n) for n in range(30))
    with pytest.raises(BrokenProcessPool, match="SIGKILL"):
        next(results)
    assert runs_in(tmp_path / "log")[:31] == list(range(31))


def test_a_result_in_a_loan_survives_other_workers_deaths(pool, tmp_path):
    def work(n):
        eventually((tmp_path / "go").exists)
        return np.full(50_000, n) if n else os.kill(os.getpid(), signal.SIGKILL)

    pids = set(pool.map(lambda _: time.sleep(0.05) or os.getpid(), range(8)))

    def hold_up(_):
        """On the pool's own thread, which then reads nothing until both workers have died."""
        maps.extend(pool.map(work, [n, 0], chunksize=2) for n in (1, 2))
        (tmp_path / "go").touch()
        eventually(lambda: all_gone(pids), 3)

    maps = []
    pool.submit(time.sleep, 0.2).add_done_callback(hold_up)
    eventually(lambda: len(maps) == 2)
    assert [next(results)[0] for results in maps] == [1, 2]


def test_a_caller_that_does_not_ignore_sigpipe_survives_its_dead_workers(box):
    script = """
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)

    def submit_to_the_dead(future):
        # This runs on the pool's own thread, which therefore cannot notice the death.
        os.kill(future.result(), signal.SIGKILL)
        os.waitid(os.P_PID, future.result(), os.WEXITED | os.WNOWAIT)
        later.append(pool.submit(len, argument))

    later = []
    with ProcessPoolExecutor(1) as pool:
        for argument in ("abc", np.ones(50_000)):
            first = pool.submit(lambda: time.sleep(0.2) or os.getpid())
            first.add_done_callback(submit_to_the_dead)
            while not later:
                time.sleep(0.01)
            print(later.pop().result())
    """
    assert output_of(box, script).split() == ["3", "50000"]


def test_random_kills_fail_at_most_one_task_each(tmp_path):
    def note_pid():
        (tmp_path / f"pid{os.getpid()}").touch()

    def work(n):
        time.sleep(0.002)
        return logged(tmp_path / "log", n)

    rng, killed = random.Random(0), set()
    with ProcessPoolExecutor(2, initializer=note_pid) as pool:
        futures = [pool.submit(work, n) for n in range(600)]
        for _ in range(4):
            living = eventually(lambda: set(tmp_path.glob("pid*")) - killed or futures[-1].done())
            if living is not True:
                time.sleep(rng.random() / 20)
                killed.add(victim := rng.choice(sorted(living)))
                os.kill(int(victim.name[3:]), signal.SIGKILL)
    failed = {n for n, future in enumerate(futures) if future.exception()}
    assert len(failed) <= len(killed) and killed
    assert all(np.all(f.result() == n) for n, f in enumerate(futures) if n not in failed)
    runs = runs_in(tmp_path / "log")
    assert len(runs) == len(set(runs)) and set(runs) | failed == set(range(600))


def test_a_task_that_is_stuck_in_c_times_out_and_the_others_finish():
    def work(n):
        return ctypes.PyDLL(None).sleep(1000) if n == 3 else time.sleep(0.1) or n

    with ProcessPoolExecutor(1, task_timeout=1) as pool:
        futures = [pool.submit(work, n) for n in range(5)]
        with pytest.raises(TimeoutError, match="task_timeout=1 s"):
            futures.pop(3).result()
        assert [future.result() for future in futures] == [0, 1, 2, 4]
        assert list(pool.map(work, [0] * 13, chunksize=13)) == [0] * 13


@pytest.mark.parametrize(
    ("initializer", "words"), [(lambda: 1 / 0, "ZeroDivision"), (lambda: os._exit(4), "code 4")]
)
def test_a_failing_initializer_breaks_the_pool(initializer, words):
    with ProcessPoolExecutor(1, initializer=initializer) as pool:
        with pytest.raises(BrokenProcessPool, match=words):
            pool.submit(abs, 1).result()
        with pytest.raises(BrokenProcessPool, match=words):
            pool.submit(abs, 1)


def test_workers_are_replaced_after_their_share_of_tasks():
    with ProcessPoolExecutor(2, max_tasks_per_child=4) as pool:
        results = list(pool.map(lambda _: np.full(50_000, os.getpid()), range(14)))
    pids = [int(each[0]) for each in results]
    assert max(map(pids.count, pids)) == 4 and all_gone(pids)


def test_shutdown_cancels_what_is_queued_and_finishes_what_runs(tmp_path):
    pool = ProcessPoolExecutor(1)
    running = pool.submit(eventually, (tmp_path / "go").exists)
    queued, results = pool.submit(abs, 1), pool.map(abs, range(9))
    eventually(running.running)
    pool.shutdown(wait=False, cancel_futures=True)
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(abs, 1)
    (tmp_path / "go").touch()
    pool.shutdown()
    assert running.result(0) and queued.cancelled()
    with pytest.raises(concurrent.futures.CancelledError):
        next(results)


STUCK = """
import ctypes, subprocess

def stuck(in_c):
    child = subprocess.Popen(["sleep", "1000"])
    try:
        print(os.getpid(), child.pid)
        ctypes.PyDLL(None).system(b"trap '' INT; sleep 1000") if in_c else time.sleep(1000)
    finally:
        open("cleaned", "w").close()

pool = ProcessPoolExecutor(2)
futures = [pool.submit(stuck, n % 2) for n in range(6)]
"""


def pids_of(process):
    return [pid for _ in range(2) for pid in process.stdout.readline().split()]


@pytest.mark.parametrize(
    "waiting",
    [
        "futures[0].result()",
        "wait(futures)",
        "try: wait(futures)\nfinally: pool.shutdown()",
        "pass",
    ],
)
def test_ctrl_c_ends_the_work(box, waiting):
    process = box.start(write(box, STUCK + waiting))
    pids = pids_of(process)
    process.send_signal(signal.SIGINT)
    assert finish(process, 20).stderr.count("KeyboardInterrupt") == 1
    eventually(lambda: all_gone(pids))
    assert box.leftovers() == [] and (waiting == "pass" or (box.folder / "cleaned").exists())


@pytest.mark.skipif(not can_mount(), reason="needs a mount namespace")
def test_nothing_outlives_a_caller_that_is_killed(box):
    script = """
pool.submit(id, np.ones(10**6)), pool.map(id, [np.ones(10**6)] * 2)
if not os.fork():
    sys.stdin.read()
    print(os.listdir("/dev/shm"))
    os._exit(0)
print("ready")
time.sleep(1000)
"""
    options = {"prefix": with_own_shm("size=99m"), "stdin": -1, "env": {"PYTHONWARNINGS": "ignore"}}
    process = box.start("-u", write(box, STUCK + script), **options)
    pids = [word for _ in range(3) for word in process.stdout.readline().split() if word != "ready"]
    process.kill()
    eventually(lambda: all_gone(pids))
    assert len(pids) == 4 and finish(process).stdout == "[]\n" and box.leftovers() == []


def test_pending_tasks_finish_at_exit_and_when_the_pool_is_dropped(box):
    script = """
    import atexit, threading
    results = ProcessPoolExecutor(1).map(abs, range(-3, 0))
    print(list(results))
    while threading.active_count() > 1:
        time.sleep(0.01)
    pool = ProcessPoolExecutor(1)
    future = pool.submit(time.sleep, 0.2)
    if not os.fork():
        try:
            future.result()
        except RuntimeError as error:
            sys.exit(int("forked child" not in str(error)))
    assert os.wait()[1] == 0
    atexit.register(lambda: print(future.done()))
    """
    result = box.python("-u", write(box, script), env={"PYTHONWARNINGS": "ignore"})
    assert (result.returncode, result.stdout, result.stderr) == (0, "[3, 2, 1]\nTrue\n", "")
