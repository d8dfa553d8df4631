"""Jobs under gVisor, whose pipes behave as in Linux before 5.6, and whose /proc is smaller."""

import shutil
import subprocess

import pytest

RUNSC = ["runsc", "--network=none", "do"]
pytestmark = pytest.mark.slow


@pytest.fixture
def under_gvisor(box):
    if not shutil.which("runsc") or subprocess.run([*RUNSC, "true"]).returncode:
        pytest.skip("needs runsc, and the right to run it")

    def run(text):
        script = box.folder / box.write(text, zmqdist=True)
        result = box.python(script, prefix=RUNSC)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    return run


def test_the_first_rank_to_exit_leaves_the_others_running(under_gvisor):
    text = """
        def work():
            total = np.ones(100_000)
            dist.all_reduce(total)
            time.sleep(dist.get_rank())
            return int(total.sum())
        print(dist.launch(work, 3))
        """
    assert under_gvisor(text) == "[300000, 300000, 300000]\n"


def test_a_killed_launcher_takes_its_ranks_along(under_gvisor):
    text = """
        import subprocess
        code = "import os, time; print(os.getpid()); time.sleep(100)"
        command = ["-m", "zmqdist", "run", "-n2", "--no-tags", "--no-python", sys.executable, "-c"]
        with subprocess.Popen([sys.executable, *command, code], stdout=subprocess.PIPE) as job:
            pids = [int(job.stdout.readline()) for _ in range(2)]
            job.kill()
        from zmqdist.host.process import Process
        while not all(Process.of(pid).is_dead() for pid in pids):
            time.sleep(0.01)
        """
    under_gvisor(text)


@pytest.mark.parametrize("url", ["env://", "tcp://127.0.0.1:29500"])
def test_ranks_meet_without_a_launcher_and_notice_a_death(under_gvisor, url):
    text = f"""
        rank = int(not os.fork())
        os.environ |= dict(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
        dist.init_process_group(init_method={url!r}, rank=rank, world_size=2, timeout=20)
        total = dist.all_reduce_value(rank + 1)
        if rank:
            os._exit(0)
        try:
            dist.barrier()
        except dist.PeerFailedError as error:
            print(total, error.ranks)
        """
    assert under_gvisor(text) == "3 [1]\n"


def test_a_file_store_works_or_says_what_it_lacks(under_gvisor):
    text = """
        try:
            print(dist.FileStore("/dev/shm/store").add("n", 7))
        except dist.DistStoreError as error:
            print(error)
        """
    output = under_gvisor(text)
    assert output == "7\n" or "needs open file description locks" in output
