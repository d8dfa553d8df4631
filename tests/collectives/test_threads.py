"""Threads that use groups at the same time. Under `tox -e py314t` no GIL keeps them apart."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import zmqdist as dist
from tests.jobs import on_each_rank

THREADS, STEPS = 4, 200


def in_threads(function, arguments):
    with ThreadPoolExecutor(len(arguments)) as pool:
        return list(pool.map(function, range(len(arguments)), arguments))


@pytest.mark.skipif("t" not in sys.abiflags, reason="needs a free-threaded Python")
def test_the_gil_stays_off():
    def use_every_part():
        dist.rpc.init_rpc(str(dist.get_rank()))
        assert dist.rpc.rpc_sync(0, np.sum, (dist.share(np.ones(10**6)),)) == 10**6
        dist.rpc.shutdown()
        return sys._is_gil_enabled()

    assert dist.launch(use_every_part, 2) == [False, False]


@on_each_rank(2)
def test_each_thread_has_a_group(rank, size):
    def work(number, group):
        for step in range(STEPS):
            mine = np.arange([1, 3000, 50_000][step % 3]) + number + step
            work = dist.all_reduce(total := mine * (rank + 1), group=group, async_op=True)
            doubled = work.get_future().then(lambda done: done.value()[0] * 2)
            values = dist.all_gather_values({"from": [rank, number]}, group)
            assert values == [{"from": [0, number]}, {"from": [1, number]}]
            dist.sendrecv(mine + rank, 1 - rank, theirs := np.empty_like(mine), 1 - rank, group)
            assert (theirs == mine + 1 - rank).all() and (doubled.wait() == mine * 6).all()
            assert (total == mine * 3).all()

    in_threads(work, [dist.new_group() for _ in range(THREADS)])


@on_each_rank(2)
def test_threads_share_a_group_and_a_counter(rank, size):
    counter = dist.Counter()

    def work(number, _):
        for step in range(STEPS):
            receive = dist.irecv_value(1 - rank, tag=number)
            dist.wait_all([dist.isend_value([step, number], 1 - rank, tag=number), receive])
            assert receive.result() == [step, number]
            dist.all_reduce(ones := np.ones(5), async_op=True).wait()  # any two of these match
            assert (ones == 2).all()
        return [counter.fetch_add(1) for _ in range(STEPS)]

    drawn = dist.all_gather_values(in_threads(work, range(THREADS)))
    assert sorted(np.ravel(drawn)) == list(range(size * THREADS * STEPS))


@on_each_rank(2)
def test_a_busy_callback_keeps_no_other_thread_out_of_the_group(rank, size):
    began, has_sent = threading.Event(), []

    def spin(_):
        began.set()
        while not has_sent:
            pass

    future = dist.irecv(np.empty(1), 1 - rank).get_future().then(spin)
    dist.barrier()
    dist.send(np.ones(1), 1 - rank)
    assert began.wait(20)
    has_sent.append(dist.isend(np.ones(1), 1 - rank, tag=1))
    future.wait()
    dist.recv(np.empty(1), 1 - rank, tag=1)
