import operator
import os
import subprocess
import sys
import threading
import time
import warnings

import numpy as np
import pytest

import zmqdist as dist
from tests.jobs import on_new_ranks
from tests.polling import eventually
from tests.rpc.workers import current_agent, on_workers
from zmqdist import rpc


def test_a_world_of_one_needs_no_address_and_can_start_again():
    for _ in range(3):
        descriptors = len(os.listdir("/proc/self/fd"))
        rpc.init_rpc("solo", rank=0, world_size=1)
        assert rpc.rpc_sync("solo", operator.add, (1, 2)) == 3
        rpc.shutdown()
    eventually(lambda: len(os.listdir("/proc/self/fd")) <= descriptors)
    assert not [thread for thread in threading.enumerate() if thread.name == "zmqdist-rpc"]


@pytest.mark.parametrize(
    ("name", "detail"),
    [
        ("", "must be non-empty"),
        ("x" * 128, "shorter than 128"),
        ("a b", ""),
        ("a\n", ""),
        ("é", ""),
    ],
)
def test_a_bad_name_is_refused_and_changes_nothing(name, detail):
    with pytest.raises(RuntimeError, match=f"Worker name must match.*{detail}"):
        dist.init_rpc(name)
    assert dist.join_rpc() is None
    for call in (rpc.shutdown, rpc.get_worker_info, dist.sync_rpc, lambda: dist.rpc(0, abs, (1,))):
        with pytest.raises(RuntimeError, match=r"^RPC has not been initialized"):
            call()


def test_the_first_spelling_works_over_the_default_group_and_its_url(tmp_path):
    def worker(rank, url):
        dist.init_process_group("gloo", url, rank=rank, world_size=2)
        with pytest.raises(RuntimeError, match="'twin' is not unique"):
            dist.init_model_parallel("twin", init_method=url)
        dist.join_rpc()

        name = "A-z_0:" + "x" * 120 + str(rank)
        dist.init_model_parallel(name, dist.RpcBackend.PROCESS_GROUP, rank, url)
        with pytest.raises(RuntimeError, match="is already initialized"):
            dist.init_rpc("not a valid name")
        other = dist.get_worker_id(name[:-1] + str(1 - rank))
        assert (other.id, dist.get_worker_id().name) == (1 - rank, name)
        assert dist.rpc(other, operator.add, (rank, 10)) == rank + 10
        assert dist.remote(other, pow, (2, 5)).to_here() == 32
        for _ in range(3):
            future = dist.rpc(other, time.sleep, (0.05,), async_call=True)
            dist.sync_rpc()
            assert future.done()
        if rank == 1:
            time.sleep(0.2)
            assert dist.rpc(other, abs, (-1,)) == 1  # rank 0 has joined, and keeps serving
        dist.join_rpc()
        dist.join_rpc()
        with pytest.raises(RuntimeError, match=r"^RPC has not been initialized"):
            dist.rpc(other, abs, (1,))
        dist.barrier()

    for url in (f"file://{tmp_path}/store", f"ipc://{tmp_path}/socket"):
        dist.spawn(worker, (url,), 2)


def pass_on(times, path):
    time.sleep(0.03)
    if times:
        rpc.rpc_async((rpc.get_worker_info().id + 1) % 3, pass_on, (times - 1, path))
    else:
        path.write_text("reached")


def test_shutdown_waits_for_calls_that_handlers_start(tmp_path):
    on_workers(3, pass_on, 12, tmp_path / "end")
    assert (tmp_path / "end").read_text() == "reached"


def test_shutdown_names_who_has_not_come_and_a_hasty_one_fails_the_calls_to_it():
    def worker():
        rpc.init_rpc(f"worker{dist.get_rank()}")
        if dist.get_rank() == 0:
            with pytest.raises(dist.DistTimeoutError) as raised:
                rpc.shutdown(timeout=0.3)
            assert raised.value.ranks == [1]
        dist.barrier()
        if dist.get_rank() == 1:
            for call in (rpc.rpc_sync, lambda *a: rpc.rpc_async(*a).wait()):
                with pytest.raises(dist.PeerFailedError, match=r"worker0.*shut down"):
                    call(0, abs, (1,))
            rpc.shutdown()
        dist.barrier()

    on_new_ranks(2, worker)


def run_script(tmp_path, text, ranks, *options):
    (tmp_path / "script.py").write_text(text)
    command = [sys.executable, "-m", "zmqdist", "run", "-n", str(ranks), *options, "script.py"]
    env = os.environ | {"ZMQDIST_RUNTIME_DIR": str(tmp_path), "PYTHONPATH": os.getcwd()}
    done = subprocess.run(
        command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=60
    )
    assert not list(tmp_path.glob("zmqdist-*"))
    return done


def test_functions_in_main_use_the_callees_globals_and_classes(tmp_path):
    script = """
import dataclasses, os
from zmqdist import rpc
rank, seen = int(os.environ["RANK"]), []

@dataclasses.dataclass
class Point:
    x: int

def keep(point):
    seen.append(point)
    return Point(len(seen))

rpc.init_rpc(f"w{rank}")
if rank == 0:
    def only_here():
        return os.environ["RANK"]
    assert [rpc.rpc_sync(1, keep, (Point(n),)) for n in (7, 8)] == [Point(1), Point(2)]
    assert rpc.rpc_sync(1, only_here) == "1"
rpc.shutdown()
print(seen)
"""
    done = run_script(tmp_path, script, 2)
    assert sorted(done.stdout.splitlines()) == ["[0] []", "[1] [Point(x=7), Point(x=8)]"], (
        done.stderr
    )


def test_a_death_fails_pending_calls_frees_its_references_and_lets_shutdown_return(tmp_path):
    script = """
import os, time, numpy, pytest, zmqdist
from zmqdist import rpc
from tests.rpc.workers import current_agent, die, leftovers
rank, kept = int(os.environ["RANK"]), []

def keep(rref):
    kept.append(rref)

rpc.init_rpc(f"w{rank}")
try:
    if rank == 0:
        rpc.rpc_sync(2, keep, (rpc.remote(1, list),))
        rpc.rpc_sync(2, keep, ([rpc.RRef([]), numpy.ones(2**18)],))
        theirs, pending = rpc.remote(2, list), rpc.rpc_async(2, time.sleep, (50,))
        start = time.monotonic()
        for call in (lambda: rpc.rpc_sync(2, die), pending.wait, theirs.to_here,
                     lambda: rpc.rpc_async(2, abs, (1,)).wait()):
            with pytest.raises(zmqdist.PeerFailedError, match="'w2'.*died") as raised:
                call()
            assert raised.value.ranks == [2]
        assert time.monotonic() - start < 5
        del theirs, call, raised
        assert not leftovers([0, 1])
finally:
    rpc.shutdown()
print("done")
"""
    done = run_script(tmp_path, script, 3, "--keep-going")
    assert sorted(done.stdout.splitlines()) == ["[0] done", "[1] done"], done.stderr


def test_a_script_may_end_without_shutdown_and_with_calls_in_flight(tmp_path):
    script = """
import os, time, numpy
from zmqdist import rpc
rpc.init_rpc("w" + os.environ["RANK"])
for to in (0, 1):
    rpc.rpc_async(to, time.sleep, (50,))
    kept = rpc.remote(to, len, (numpy.ones(2**20),))
"""
    done = run_script(tmp_path, script, 2)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_forked_child_gets_a_clear_error_and_leaves_the_parents_arrays_alone():
    def check():
        array = rpc.rpc_sync(1, np.arange, (2**20,))
        warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
        child = os.fork()
        if not child:
            del array
            try:
                rpc.rpc_sync(1, abs, (1,))
            except RuntimeError as error:
                os._exit(0 if "forked" in str(error) else 1)
            os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        rpc.rpc_sync(1, np.zeros, (2**20, int))
        np.testing.assert_array_equal(array, np.arange(2**20))

    on_workers(2, check)


def test_workers_on_different_hosts_are_refused():
    def worker(rank):
        os.environ["ZMQDIST_HOST_ID"] = f"host{rank}"
        with pytest.raises(dist.DistBackendError, match="one machine"):
            rpc.init_rpc(f"worker{rank}")

    dist.spawn(worker, nprocs=2)


def test_large_arrays_go_in_frames_when_shared_memory_is_short():
    def worker():
        import shm.pool

        shm.pool.free_bytes = lambda: 2**20
        rpc.init_rpc(f"worker{dist.get_rank()}")
        array = np.arange(2**21)
        answer = rpc.rpc_sync(1 - dist.get_rank(), np.negative, (array,))
        np.testing.assert_array_equal(answer, -array)
        assert answer.flags.writeable and current_agent().outstanding()["loans"] == 0
        rpc.shutdown()

    on_new_ranks(2, worker)
