"""`launch` and `spawn`."""

import multiprocessing
import os
import pickle
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest

import zmqdist as dist
from tests.failures.sandbox import all_gone, finish
from tests.polling import eventually


def test_a_closure_gets_its_arguments_and_the_results_come_in_rank_order(box, capfd):
    offset = np.arange(2**18)

    def work(factor, *, extra):
        time.sleep(0.1 * (2 - dist.get_rank()))
        print("hello", end="")
        return offset + dist.get_rank() * factor + extra

    results = dist.launch(work, 3, (10,), {"extra": 5})
    assert np.array_equal(results, [offset + 5, offset + 15, offset + 25])
    assert all(result.flags.writeable for result in results)
    assert sorted(capfd.readouterr().out.splitlines()) == ["[0] hello", "[1] hello", "[2] hello"]
    assert box.leftovers() == []


@pytest.mark.parametrize("source", ["-c", "script", "notebook"])
def test_functions_and_classes_from_main_travel_both_ways(box, source):
    text = """
import dataclasses, zmqdist as dist
@dataclasses.dataclass
class Point:
    x: int
def work(start):
    points = dist.all_gather_values(Point(start.x + dist.get_rank()))
    assert all(isinstance(point, Point) for point in points)
    return points[-1 - dist.get_rank()]
print(dist.launch(work, 2, (Point(5),)) == [Point(6), Point(5)])
"""
    if source == "notebook":
        pytest.importorskip("IPython")
        shell = "from IPython import InteractiveShell as S; S.instance().run_cell(sys.argv[1])"
        env = {"IPYTHONDIR": str(box.folder), "PYTHONWARNINGS": ""}
        result = box.python("-c", f"import sys; {shell}", text, env=env)
    else:
        result = box.python(*(["-c", text] if source == "-c" else [box.write(text)]))
    assert (result.stdout, result.stderr) == ("True\n", "")


def test_a_failure_carries_the_rank_its_traceback_and_its_code():
    def work():
        if dist.get_rank() == 1:
            raise KeyError("mine")
        dist.barrier()

    with pytest.raises(dist.ProcessFailedError, match=r"(?s)rank 1 failed.*in work.*mine") as error:
        dist.launch(work, 2)
    copy = pickle.loads(pickle.dumps(error.value))
    assert (copy.rank, copy.exitcode, str(copy)) == (1, 1, str(error.value))


@pytest.mark.parametrize(
    ("work", "message"),
    [(lambda: sys.exit(0), "before its function had returned"), (threading.Lock, "cannot pickle")],
)
def test_a_rank_with_no_result_to_give_is_a_failure(work, message):
    with pytest.raises(dist.ProcessFailedError, match=message):
        dist.launch(work, 1)


def test_a_timeout_ends_the_job_and_names_the_ranks_that_had_not_finished(tmp_path):
    def work():
        (tmp_path / str(os.getpid())).touch()
        time.sleep(100 * dist.get_rank())

    for seconds in (1, 2, 4, 8, 16):  # on a busy machine, rank 0 needs longer to start
        with pytest.raises(dist.DistTimeoutError, match=f"not finish within {seconds} s") as error:
            dist.launch(work, 2, timeout=timedelta(seconds=seconds))
        if 0 not in error.value.ranks:
            break
    assert error.value.ranks == [1]
    assert all_gone(path.name for path in tmp_path.iterdir())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: dist.launch(print, 0), ValueError, "from 1 to 512"),
        (lambda: dist.launch(print, 2.0), TypeError, "integer"),
        (lambda: dist.launch(2, print), TypeError, "fn must be callable"),
        (lambda: dist.launch(print, 1, "text"), TypeError, "args must be a tuple"),
        (lambda: dist.launch(print, 1, (threading.Lock(),)), TypeError, "cannot be pickled"),
        (lambda: dist.launch(print, 1, timeout=-1), ValueError, "negative"),
        (lambda: dist.spawn(print, join=False), ValueError, "always waits"),
    ],
)
def test_wrong_arguments_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_jobs_from_several_threads_stay_apart_and_leave_no_descriptor(box):
    def job(number):
        return dist.launch(lambda: dist.all_gather_values(number + dist.get_rank()), 2)

    job(0)
    before = len(os.listdir("/proc/self/fd"))
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(job, [10, 20])) == [[[10, 11]] * 2, [[20, 21]] * 2]
    eventually(
        lambda: len(os.listdir("/proc/self/fd")) <= before
    )  # ZeroMQ closes in the background
    assert box.leftovers() == []


def test_spawn_passes_the_rank_and_multiprocessings_own_objects(box):
    script = box.write(
        """
        import multiprocessing

        def work(rank, queue, simple, pipe, counter, event):
            assert not dist.is_initialized()
            dist.init_process_group()
            queue.put((rank, dist.all_gather_values(rank * 2)))
            simple.put(rank)
            with counter.get_lock():
                counter.value += rank + 1
                pipe.send(rank)
            event.set()
            return counter  # cannot be pickled, and need not be

        if __name__ == "__main__":
            mp = multiprocessing.get_context("spawn")
            queue, simple, (ours, theirs) = mp.Queue(), mp.SimpleQueue(), mp.Pipe()
            counter, event = mp.Value("i", 10), mp.Event()
            assert dist.spawn(work, (queue, simple, theirs, counter, event), nprocs=2) is None
            print(sorted(queue.get(timeout=10) for _ in range(2)), counter.value, event.is_set())
            print(simple.get() + simple.get(), ours.recv() + ours.recv())
        """,
        zmqdist=True,
    )
    result = box.python(script)
    assert (result.stdout, result.stderr) == ("[(0, [0, 2]), (1, [0, 2])] 13 True\n1 1\n", "")


def test_a_pipe_reaches_a_launched_rank():
    ours, theirs = multiprocessing.Pipe()
    with ours, theirs:
        dist.launch(lambda: theirs.send("hello"), 1)
        assert ours.poll(0)
        assert ours.recv() == "hello"


@pytest.mark.slow
def test_only_tensors_that_were_shared_stay_shared(box):
    pytest.importorskip("torch")
    script = box.write(
        """
        import torch
        shared, private = torch.arange(2).share_memory_(), torch.arange(2)
        def work(rank):
            shared[rank] += 10
            private[rank] += 10
        dist.spawn(work)
        print(shared.tolist(), private.tolist(), private.is_shared())
        """,
        zmqdist=True,
    )
    result = finish(box.start(script, env={"PYTHONWARNINGS": ""}))
    assert result.stdout == "[10, 1] [0, 1] False\n", result.stderr
