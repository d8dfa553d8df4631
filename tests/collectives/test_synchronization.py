"""`Counter` and `Lock`."""

import os
import pickle
import resource
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import zmqdist as dist
from tests.failures.interrupts import interrupt, with_handler
from tests.jobs import on_each_rank, on_ranks


@on_each_rank(3)
def test_every_ticket_is_handed_out_once(rank, size):
    counter = dist.Counter(-5)
    with ThreadPoolExecutor(2) as threads:
        one, two = threads.map(lambda _: [counter.fetch_add(1) for _ in range(5000)], range(2))
    tickets = [each for own in dist.all_gather_values(one + two) for each in own]
    assert sorted(tickets) == list(range(-5, size * 10_000 - 5))
    assert counter.value == size * 10_000 - 5
    if rank:
        pair = dist.Counter(group=dist.split_group(None, [[0], [1, 2]]))
        assert pair.fetch_add(-(2**40)) in (0, -(2**40))
    else:
        dist.split_group(None, [[0], [1, 2]])


@on_each_rank(2)
def test_wrong_uses_are_refused(rank, _):
    with pytest.raises(dist.MismatchError, match=r"Counter\(0\).*Counter\(1\)"):
        dist.Counter(rank)
    with pytest.raises(dist.MismatchError):
        dist.Lock() if rank else dist.Counter()
    counter, lock = dist.Counter(), dist.Lock()
    with pytest.raises(TypeError):
        counter.fetch_add(1.5)
    with pytest.raises(OverflowError):
        counter.fetch_add(2**63)
    for each in (counter, lock):
        with pytest.raises(TypeError, match="all ranks make it together"):
            pickle.dumps(each)
    with pytest.raises(RuntimeError, match="does not hold"):
        lock.release()
    with lock, pytest.raises(RuntimeError, match="would wait for itself"):
        lock.acquire()
    assert counter.value == 0


@on_each_rank(3)
def test_one_thread_of_one_rank_holds_the_lock(_, size):
    lock, total = dist.Lock(), dist.shared_empty(1, int)

    def add(_):
        for _ in range(300):
            with lock:
                seen = int(total[0])
                os.sched_yield()
                total[0] = seen + 1

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(add, range(2)))
    dist.barrier()
    assert total[0] == size * 600


def test_a_waiter_sleeps_and_gives_up_in_time():
    def rank():
        lock = dist.Lock(group := dist.new_group())
        if dist.get_rank() == 0:
            lock.acquire()
        dist.barrier()
        if dist.get_rank() == 1:
            sleeps = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
            assert not lock.acquire(blocking=False) and not lock.acquire(timeout=0.1)
            assert resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw > sleeps
            group._member.communicator.set_timeout(0.05)
            with pytest.raises(dist.DistTimeoutError, match="rank 0 holds it"):
                lock.acquire()
            group._member.communicator.set_timeout(60)
        dist.barrier()
        if dist.get_rank() == 0:
            time.sleep(0.05)
            return lock.release()
        return lock.acquire()

    assert on_ranks(2, rank) == [None, True]


@pytest.mark.parametrize("blocking", [True, False])
def test_a_holder_that_dies_is_named(tmp_path, blocking):
    def rank():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        lock = dist.Lock()
        if dist.get_rank() == 1:
            lock.acquire()
        dist.barrier()
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            while not lock.acquire(blocking):
                time.sleep(0.01)
        except dist.PeerFailedError as error:
            (tmp_path / "error").write_text(f"{list(error.ranks)} {error}")

    with pytest.raises(dist.ProcessFailedError):
        dist.launch(rank, 2, timeout=60)
    assert (text := (tmp_path / "error").read_text()).startswith("[1] ") and "rank 1" in text


@on_each_rank(1)
def test_ctrl_c_never_leaves_the_lock_held(*_):
    lock = dist.Lock()

    def hold():
        with lock:
            len([])

    def while_another_thread_lets_go(*interruption):
        with ThreadPoolExecutor(1) as other:
            other.submit(lock.acquire).result()
            other.submit(lambda: (time.sleep(0.005), lock.release()))
            return with_handler(hold, *interruption)

    for at in range(1, while_another_thread_lets_go() + 1):
        while_another_thread_lets_go(interrupt, at)
        assert lock.acquire(blocking=False), at
        lock.release()
