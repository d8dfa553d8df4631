"""Deaths, interruptions and shutdowns at awkward moments."""

import contextlib
import gc
import os
import resource
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest

import zmqdist as dist
from tests.failures.sandbox import can_mount, sandbox, with_own_shm
from tests.jobs import on_ranks
from tests.polling import eventually
from tests.rpc.workers import current_agent, leftovers, on_mortal_workers, on_workers, vanish
from zmqdist import rpc
from zmqdist.rpc.agent.messages import decode_header
from zmqdist.rpc.core.termination import TerminationDetector
from zmqdist.rpc.rref import context
from zmqdist.wire import channels, reactor, req_client

shelf, held_back = [], []


@pytest.fixture
def solo():
    rpc.init_rpc("solo", rank=0, world_size=1)
    yield current_agent()
    if current_agent():
        rpc.shutdown(graceful=False)


def shelve(value):
    shelf.append(value)


def read_the_shelf():
    return shelf.pop().to_here()


def doubt_sooner():
    context._IN_FLIGHT_SECONDS = 0.1


def pass_on_and_vanish(rref, really):
    if really:
        rpc.rpc_sync(3, shelve, (rref,))
    else:  # the owner has listed the new reference, but it is never sent
        agent = current_agent()
        rpc.wait_all(agent.rrefs.fork([rref._reference], agent.workers.peers[3], True)[1])
    vanish()


def test_an_rref_outlives_the_worker_that_passed_it_on_but_not_one_that_only_meant_to():
    def check():
        doubt_sooner()
        for worker, really in ((1, True), (2, False)):
            with pytest.raises(dist.PeerFailedError):
                rpc.rpc_sync(worker, pass_on_and_vanish, (rpc.RRef([worker]), really))
        eventually(lambda: gc.collect() >= 0 and current_agent().outstanding()["owned"] == 1)
        time.sleep(0.3)
        assert rpc.rpc_sync(3, read_the_shelf) == [1]
        assert not leftovers([0, 3])

    on_mortal_workers(4, check)


def hold_back_requests_with_rrefs_from(rank):
    handle = current_agent().on_request

    def sort(message):
        header = decode_header(message.body[0])
        if header.sender == rank and header.forks:
            held_back.append(lambda: handle(message))
        else:
            handle(message)

    current_agent().on_request = sort


def deliver_once_freed():
    eventually(lambda: held_back and not current_agent().outstanding()["owned"])
    held_back.pop()()


def use_and_vanish(rref):
    rref.rpc_async().copy()
    time.sleep(0.2)
    vanish()


def test_a_dead_workers_call_on_an_object_since_freed_does_not_hold_up_shutdown():
    def check():
        rpc.rpc_sync(1, hold_back_requests_with_rrefs_from, (2,))
        with pytest.raises(dist.PeerFailedError):
            rpc.rpc_sync(2, use_and_vanish, (rpc.remote(1, list),))
        gc.collect()
        rpc.rpc_sync(1, deliver_once_freed)
        assert not leftovers([0, 1])

    on_mortal_workers(3, check)


def test_a_failed_call_keeps_none_of_its_arguments():
    def check():
        with pytest.raises(dist.PeerFailedError):
            rpc.rpc_sync(1, vanish)
        eventually(lambda: current_agent().workers.peers[1].gone)
        never_made = rpc.remote(0, int, ("x",))
        gc.disable()
        argument = np.arange(2**18)
        watched, future = weakref.ref(argument), rpc.rpc_async(1, len, (argument,))
        del argument
        assert future.done() and watched() is None
        gc.enable()
        with pytest.raises(ValueError, match="invalid literal"):
            never_made.rpc_sync().method(np.arange(2**18))
        eventually(lambda: gc.collect() >= 0 and not current_agent().outstanding()["loans"], 5)

    on_mortal_workers(2, check)


def test_shutdown_fails_futures_whose_replies_it_had_not_got_round_to(solo):
    add, waiting = solo.pool.add, []
    solo.pool.add = lambda job, depth=-1, *_, **__: (
        add(job, depth) if depth >= 0 else waiting.append(job)
    )
    first, second = (rpc.rpc_async(0, abs, (n,)) for n in (1, 2))
    chained = first.then(lambda _: second._await(5))
    eventually(lambda: solo.pool.finished == 2)
    time.sleep(0.1)
    rpc.shutdown(graceful=False)
    assert chained.value() is True
    with pytest.raises(RuntimeError, match="cut short by shutdown"):
        first.value()


def test_a_handler_may_stop_its_worker_but_a_graceful_stop_is_refused_and_changes_nothing(solo):
    for wait in (rpc.shutdown, dist.sync_rpc, dist.join_rpc):
        with pytest.raises(RuntimeError, match="a handler cannot wait"):
            rpc.rpc_sync(0, wait)
    assert rpc.rpc_sync(0, abs, (-1,)) == 1
    with pytest.raises(RuntimeError, match=r"shut ?down"):
        rpc.rpc_async(0, rpc.shutdown, (False,)).wait()
    eventually(lambda: current_agent() is None)


@pytest.mark.parametrize("frames_sent", range(5))
def test_ctrl_c_between_the_frames_of_a_call_spoils_no_other(solo, monkeypatch, frames_sent):
    def torn(socket, frames, flags):
        monkeypatch.undo()
        for number, frame in enumerate(frames[:frames_sent], 1):
            socket.send(frame, 0 if number == len(frames) else channels.zmq.SNDMORE)
        raise KeyboardInterrupt

    shelf.clear()
    monkeypatch.setattr(channels, "send_frames", torn)
    with pytest.raises(KeyboardInterrupt):
        rpc.rpc_async(0, shelve, (np.arange(1000),))  # four frames
    assert rpc.rpc_async(0, abs, (-2,), timeout=5).wait() == 2
    rpc.shutdown(timeout=5)
    assert len(shelf) == (frames_sent == 4)


def test_a_call_that_gets_no_socket_leaves_nothing_for_shutdown_to_wait_for():
    def check():
        with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="open files"):
            patch.setattr(req_client, "new_socket", Mock(side_effect=OSError("many open files")))
            rpc.rpc_sync(1, id, (rpc.RRef(1),))
        assert not leftovers([0, 1])

    on_workers(2, check)


@contextlib.contextmanager
def without_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def call_while_one_has_no_descriptors():
    rank = dist.get_rank()
    dist.barrier()  # which is imported on first use
    rpc.init_rpc(f"worker{rank}")
    with without_descriptors() if rank == 1 else contextlib.nullcontext():
        dist.barrier()
        assert rpc.rpc_async(1 - rank, abs, (-1,)).wait() == 1
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda _: rpc.rpc_sync(1 - rank, time.sleep, (0.03,)), range(3)))
        dist.barrier()
    assert rpc.rpc_sync(1 - rank, abs, (-2,)) == 2
    rpc.shutdown()


def test_a_worker_that_is_out_of_descriptors_serves_and_makes_its_first_calls():
    on_ranks(2, call_while_one_has_no_descriptors)


def start_although_one_cannot_connect():
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Exception, match="no sockets"):
        if dist.get_rank() == 1:
            patch.setattr(reactor, "Dealer", Mock(side_effect=OSError("no sockets")))
        rpc.init_rpc(f"worker{dist.get_rank()}")


def test_a_worker_that_cannot_connect_fails_init_rpc_on_all():
    on_ranks(2, start_although_one_cannot_connect)


went_on = threading.Event()


def wait_for_the_main_thread():
    return went_on.wait(10)


def poll_slowly():
    poll = TerminationDetector._poll
    TerminationDetector._poll = lambda *arguments: time.sleep(0.3) or poll(*arguments)


def sync_and_go_on():
    rpc.init_rpc(f"worker{dist.get_rank()}")
    if dist.get_rank() == 0:
        poll_slowly()
    dist.sync_rpc()
    went_on.set()
    assert rpc.rpc_sync(0, wait_for_the_main_thread)
    rpc.shutdown()


def test_calls_made_after_sync_rpc_do_not_keep_a_slower_worker_in_it():
    dist.launch(sync_and_go_on, 2, timeout=60)


def test_shutdowns_timeout_holds_though_a_frozen_worker_takes_no_more_messages():
    def worker():
        rpc.init_rpc(f"worker{dist.get_rank()}")
        pids = dist.all_gather_values(os.getpid())
        if dist.get_rank() == 0:
            os.kill(pids[1], signal.SIGSTOP)
            try:
                while not rpc.rpc_async(1, len, (bytes(1000),), timeout=0.3).done():
                    pass
                with pytest.raises(dist.DistTimeoutError) as raised:
                    rpc.shutdown(timeout=0.3)
                assert 1 in raised.value.ranks
            finally:
                os.kill(pids[1], signal.SIGCONT)
        dist.barrier()
        with contextlib.suppress(RuntimeError):
            rpc.shutdown(graceful=False)

    dist.launch(worker, 2, timeout=30)


@pytest.mark.skipif(not can_mount(), reason="mount namespaces are refused here")
def test_arrays_pass_through_a_dev_shm_that_is_small_and_then_full(tmp_path, monkeypatch):
    script = """
        import contextlib
        from zmqdist import rpc
        from zmqdist.rpc.agent.agent import current_agent

        def negate_all():
            arrays = [np.arange(count) for count in (2**15, 2**17, 2**21) * 4]
            futures = [rpc.rpc_async(1, np.negative, (array,)) for array in arrays]
            for array, answer in zip(arrays, rpc.wait_all(futures)):
                assert np.array_equal(answer, -array) and answer.flags.writeable
            return futures

        rpc.init_rpc(f"worker{RANK}")
        if RANK == 0:
            kept = negate_all()
            borrowed = current_agent.value.workers.peers[1].borrower._mapped
            assert any(segment.views for segment in borrowed.values())
            with open("/dev/shm/filler", "wb", buffering=0) as file, contextlib.suppress(OSError):
                while True:
                    file.write(bytes(4096))
            negate_all()
        rpc.shutdown()
        """
    with sandbox(tmp_path, monkeypatch) as box:
        done = box.job(2, box.write(script, zmqdist=True), prefix=with_own_shm("size=8m"))
        assert (done.returncode, done.stderr, box.leftovers()) == (0, "", [])


def test_no_call_runs_in_a_module_that_is_half_imported(tmp_path):
    (tmp_path / "slowly.py").write_text(
        "import time\nSCALE = 1\ndef scale(x): return x * SCALE\ntime.sleep(0.3)\nSCALE = 10"
    )

    def check():
        for worker in (0, 1):
            rpc.rpc_sync(worker, lambda: sys.path.append(str(tmp_path)))
        import slowly

        return rpc.wait_all([rpc.rpc_async(1, slowly.scale, (1,)) for _ in range(4)])

    assert on_workers(2, check) == [10] * 4
