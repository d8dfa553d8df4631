"""Shared memory that a forked child or a stopped peer may still touch is never used again."""

import mmap
import os
import signal
import threading
import warnings

import numpy as np
import pytest

import zmqdist as dist
from shm.pool import Borrower, Lender
from tests.failures.sandbox import state_of
from tests.jobs import on_each_rank, on_new_ranks, options_for
from tests.polling import eventually
from zmqdist.api import shared_arrays

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


class Child:
    """A forked child, which calls the function once `result` lets it."""

    def __init__(self, function, *arguments):
        warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
        (wait, self._go), (is_ready, ready) = os.pipe(), os.pipe()
        self._pid = os.fork()
        if not self._pid:
            code = 255
            try:
                if not (grandchild := os.fork()):  # which must change nothing
                    os._exit(0)
                os.waitpid(grandchild, 0)
                os.write(ready, b"1")
                os.read(wait, 1)
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(20)
                code = int(function(*arguments))
            finally:
                os._exit(code)
        os.read(is_ready, 1)
        for fd in (wait, is_ready, ready):
            os.close(fd)

    def result(self):
        os.write(self._go, b"1")
        os.close(self._go)
        return os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])


def test_a_borrowed_array_behaves_under_fork_as_an_ordinary_one():
    def read_and_change(array):
        value = array.max() if array.min() == array.max() else 99
        array[:] = 77
        return value

    lender, borrower, children = Lender(2**30), Borrower(), []
    for number in range(1, 40):
        (array,) = borrower.borrow(lender.lend([np.full(20_000, number, np.uint8).data]))
        children.append(Child(read_and_change, array))
        array[::2] = 88
        if number == 1:
            kept = array
        del array
    assert [child.result() for child in children] == list(range(1, 40))
    assert kept[:4].tolist() == [88, 1, 88, 1] and lender.outstanding() == 0
    lender.close()


def _arena_bytes():
    return os.fstat(shared_arrays.own_arena()._segment.fileno()).st_blocks * 512


@on_each_rank(1)
def test_an_array_from_empty_lasts_for_as_long_as_a_child_may_use_it(rank, size):
    def read_and_change(array):
        total = array.sum() / len(array)
        array[:] = 77
        return total

    dist.empty(1)
    before, array = _arena_bytes(), dist.empty(100_000)
    array[:] = 5
    child = Child(read_and_change, array)
    dist.empty(200_000)  # which no child has seen, and so is freed at once
    del array
    assert _arena_bytes() - before < 1_000_000
    later = dist.empty(100_000)
    later[:] = 1
    assert child.result() == 5 and (later == 1).all()
    del later
    dist.empty(1)
    assert _arena_bytes() == before


@on_each_rank(1)
def test_a_child_may_allocate_although_another_thread_was_allocating_at_the_fork(rank, size):
    inside, forked = threading.Event(), threading.Event()

    def allocate():
        with shared_arrays._arena_locks[os.getpid()]:
            inside.set()
            forked.wait()

    dist.empty(1)
    threading.Thread(target=allocate).start()
    inside.wait()
    child = Child(lambda: len(dist.empty(7)))
    forked.set()
    assert child.result() == 7


@on_each_rank(1)
def test_a_child_cannot_wait_for_a_callback_that_its_parent_runs(rank, size):
    def wait():
        with pytest.raises(dist.DistBackendError, match="forked child"):
            future.wait()
        return 0

    inside, forked = threading.Event(), threading.Event()
    future = dist.irecv(np.empty(1), 0).get_future().then(lambda _: (inside.set(), forked.wait()))
    dist.isend(np.ones(1), 0)
    inside.wait()
    child = Child(wait)
    forked.set()
    assert child.result() == 0


@on_each_rank(1)
def test_an_array_is_used_again_where_the_kernel_cannot_free_its_pages(rank, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mmap, "MADV_REMOVE", -1)
        assert len({dist.empty(100_000).ctypes.data for _ in range(5)}) == 1


def test_a_peer_that_was_stopped_in_a_failed_call_writes_to_no_later_array():
    def stop_in_mid_write(array):
        """This rank reduces the second half, and writes it to both arrays."""
        while array[len(array) // 2 + 1000] == 1:
            pass
        os.kill(os.getpid(), signal.SIGSTOP)

    def rank():
        pids, group = dist.all_gather_values(os.getpid()), dist.new_group(pg_options=options_for())
        array = dist.empty(16_000_000)
        array[:] = 1
        dist.barrier()
        if dist.get_rank() == 1:
            threading.Thread(target=stop_in_mid_write, args=(array,)).start()
        else:
            group._member.communicator.set_timeout(0.3)
        try:
            dist.all_reduce(array, group=group)
            failed = False
        except dist.DistBackendError:
            failed = True
        del array
        later = dist.empty(16_000_000)
        later[:] = 0
        if dist.get_rank() == 0:
            eventually(lambda: state_of(pids[1]) == "T")
            os.kill(pids[1], signal.SIGCONT)
        dist.barrier()
        return failed, bool(later.any())

    for _ in range(10):  # until the stop has come before the call's end
        (failed, is_damaged), _ = on_new_ranks(2, rank)
        assert not is_damaged
        if failed:
            return
    pytest.fail("the peer was never stopped in time")
