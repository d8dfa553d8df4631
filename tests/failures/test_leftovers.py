import os
import signal

import pytest

from tests.failures.sandbox import all_gone, finish, last_words
from tests.polling import eventually

NEXT_JOB = "import zmqdist; zmqdist.ProcessGroup(zmqdist.HashStore(), 0, 1)"
BUSY = """
    dist.init_process_group(timeout=30, shm_threshold="1KiB")
    dist.all_reduce(np.arange(3))
    print(os.getpid(), flush=True)
    while not dist.broadcast_value(os.path.exists("stop")):
        array = np.arange(2**16) * (RANK + 1)
        dist.all_reduce(array)
        assert np.array_equal(array, np.arange(2**16) * 3)
        time.sleep(0.01)
    dist.barrier(dist.new_group())  # needs the store, and new sockets
    """


@pytest.mark.parametrize("threshold", ["0", "1TiB"])
@pytest.mark.parametrize("launcher", [True, False])
def test_a_script_that_closes_nothing_ends_quietly_with_work_in_flight(box, threshold, launcher):
    script = box.write(
        """
        dist.init_process_group(shm_threshold=sys.argv[1])
        group = dist.new_group()
        dist.irecv(np.empty(3), 1 - RANK, tag=5)  # never sent
        dist.isend(np.arange(2**20), 1 - RANK, tag=6)  # never received
        dist.all_reduce(np.arange(2**20), async_op=True)
        if RANK == 0:
            dist.barrier(group, async_op=True)  # never joined
        """,
        zmqdist=True,
    )
    if launcher:
        processes = [box.start_job(2, script, threshold)]
    else:
        processes = [box.start_rank(rank, 2, script, threshold) for rank in range(2)]
    for result in map(finish, processes):
        assert (result.returncode, result.stderr) == (0, "")
    assert box.leftovers() == []


def test_the_next_job_clears_a_killed_jobs_things_and_leaves_a_live_jobs_alone(box):
    script = box.write(BUSY, zmqdist=True)
    live = box.start_job(2, script)
    last_words(live, 2)
    its_things = box.leftovers()

    killed = box.start_job(2, script)
    pids = [killed.pid, *map(int, last_words(killed, 2))]
    for number in (signal.SIGSTOP, signal.SIGKILL):  # so that none can tidy up for another
        for pid in reversed(pids):
            os.kill(pid, number)
    eventually(lambda: all_gone(pids))
    assert set(box.leftovers()) > set(its_things)

    assert box.python("-c", NEXT_JOB).returncode == 0
    assert box.leftovers() == its_things
    (box.folder / "stop").touch()
    result = finish(live)
    assert (result.returncode, result.stderr) == (0, "")
    assert box.leftovers() == []


def test_the_launcher_clears_up_after_a_killed_rank(box):
    job = box.start_job(2, box.write(BUSY, zmqdist=True))
    pids = [int(word) for word in last_words(job, 2)]
    os.kill(pids[0], signal.SIGKILL)
    assert finish(job).returncode == 137
    assert all_gone(pids)
    assert box.leftovers() == []
