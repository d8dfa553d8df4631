"""Work in the background, callbacks, and threads."""

import asyncio
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import zmqdist as dist
from tests.collectives.scenarios import (
    assert_receives,
    assert_same,
    noise,
)
from tests.jobs import TRANSPORTS, on_each_rank
from tests.polling import eventually


def in_threads(function, count):
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(function, range(count)))
    finally:
        sys.setswitchinterval(before)


@on_each_rank(3, TRANSPORTS)
def test_blocking_calls_start_no_thread(rank, size):
    before = set(threading.enumerate())
    dist.all_reduce(np.arange(50_000.0)[::2])
    dist.all_gather_values(noise(50_000))
    if rank < 2:
        dist.send(noise(50_000), 1) if rank == 0 else assert_receives(noise(50_000), 0)
    assert set(threading.enumerate()) <= before


@on_each_rank(3, TRANSPORTS)
def test_every_operation_runs_in_the_background(rank, size):
    for length in (2, 5000):
        rows = np.arange(size * size * length).reshape(size, size, length) ** 2
        own, total = rows[rank], rows.sum(0)
        a, b, c = own.copy(), own.copy(), own.copy()
        d, e, f = np.zeros((3, *rows.shape), int)
        g, h, i = np.zeros((3, length), int)
        j, k = np.zeros((2, *own.shape), int)
        cases = [
            (dist.broadcast, (a, 1), a, rows[1]),
            (dist.all_reduce, (b,), b, total),
            (dist.reduce, (c, 2), c, total if rank == 2 else own),
            (dist.all_gather, (list(d), own), d, rows),
            (dist.all_gather_into_tensor, (e, own), e, rows),
            (dist.gather, (own, None if rank else list(f)), f, rows * (rank == 0)),
            (dist.scatter, (g, None if rank else list(own)), g, rows[0, rank]),
            (dist.reduce_scatter, (h, list(own)), h, total[rank]),
            (dist.reduce_scatter_tensor, (i, own), i, total[rank]),
            (dist.all_to_all, (list(j), list(own)), j, rows[:, rank]),
            (dist.all_to_all_single, (k, own), k, rows[:, rank]),
            (dist.barrier, (), own, own),
        ]
        works = [call(*arguments, async_op=True) for call, arguments, _, _ in cases]
        for work, (_, _, output, expected) in reversed(list(zip(works, cases, strict=True))):
            assert work.wait() and work.is_completed() and work.exception() is None
            assert_same(output, expected)
        assert works[1].result()[0] is b
        assert works[1].get_future().value()[0] is b


@on_each_rank(3, TRANSPORTS)
def test_calls_keep_their_order_whether_or_not_they_block(rank, size):
    array = (np.arange(6000) + rank)[::2]
    expected = np.arange(6000)[::2] + 1
    dist.broadcast(array, 1, async_op=True)
    blocks = np.random.default_rng(rank).random(25) < 0.3
    for step, blocking in enumerate(blocks):
        op = dist.ReduceOp.SUM if step % 2 else dist.ReduceOp.MAX
        dist.all_reduce(array, op, async_op=not blocking)
        expected *= size if step % 2 else 1
    assert dist.all_gather_values(rank) == [*range(size)]
    assert_same(array, expected)


@on_each_rank(3, TRANSPORTS)
def test_work_goes_on_while_the_caller_computes(rank, size):
    array = np.arange(100_000) + rank
    work = dist.all_reduce(array, async_op=True)
    deadline = time.monotonic() + 25
    while rank == 0 and not work.is_completed():
        assert time.monotonic() < deadline
        np.sort(noise(50_000))
    work.wait()
    assert_same(array, size * np.arange(100_000) + sum(range(size)))


@on_each_rank(3, TRANSPORTS)
def test_a_wait_may_time_out_and_be_repeated(rank, size):
    if rank == 0:
        work = dist.barrier(async_op=True)
        with pytest.raises(dist.DistTimeoutError, match="barrier"):
            work.wait(0.02)
        assert not work.is_completed()
        for peer in range(1, size):
            dist.send(noise(1), peer)
        assert work.wait()
    else:
        assert_receives(noise(1), 0)
        dist.barrier()


@on_each_rank(3, TRANSPORTS)
def test_an_error_belongs_to_its_own_work(rank, size):
    array = np.arange(3)
    bad, good = (dist.all_reduce(a, async_op=True) for a in (np.zeros(1 + rank), array))
    good.wait()
    assert isinstance(bad.exception(), dist.MismatchError) and not bad.is_success()
    with pytest.raises(dist.MismatchError):
        bad.wait()
    assert_same(array, size * np.arange(3))


@on_each_rank(3, TRANSPORTS)
def test_callbacks_may_start_collectives(rank, size):
    def again(done):
        (array,) = done.value()
        dist.all_reduce(array)
        return dist.all_reduce(array, async_op=True).get_future().wait()[0]

    for step in range(15):
        future = dist.all_reduce(np.arange(4) + step, async_op=True).get_future()
        time.sleep(0.004 * (step % size == rank))  # so this rank's callback comes late
        chained = future.then(again)
        assert dist.broadcast_value(rank, src=1) == 1
        assert_same(chained.wait(), (np.arange(4) + step) * size**3)


@on_each_rank(3, TRANSPORTS)
def test_a_callback_that_exits_does_not_stop_the_group(rank, size):
    if rank == 0:
        chained = dist.barrier(async_op=True).get_future().then(lambda _: sys.exit(3))
        dist.send(noise(1), 1)
        with pytest.raises(SystemExit):
            chained.wait()
    else:
        if rank == 1:
            assert_receives(noise(1), 0)
        dist.barrier()


@on_each_rank(3, TRANSPORTS)
def test_a_receives_callback_may_wait_for_the_next_receive(rank, size):
    # Messages that are in the ring already complete both receives in one step.
    for sent_first in (True, False):
        arrays = np.zeros((2, 4), np.uint8)
        for index in range(2 if rank == 1 and sent_first else 0):
            dist.send(noise(4, index), 0)
        dist.barrier()
        if rank == 0:
            first, second = (dist.irecv(array, 1) for array in arrays)
            chained = first.get_future().then(lambda _, second=second: second.wait(10))
        dist.barrier()
        for index in range(2 if rank == 1 and not sent_first else 0):
            dist.send(noise(4, index), 0)
        if rank == 0:
            assert chained.wait()
            assert_same(arrays, np.stack([noise(4, 0), noise(4, 1)]))


@on_each_rank(3, TRANSPORTS)
def test_work_can_be_awaited(rank, size):
    async def total():
        return await dist.all_reduce(np.array([rank]), async_op=True).get_future()

    assert asyncio.run(total())[0] == sum(range(size))


@on_each_rank(2, TRANSPORTS)
def test_threads_use_different_groups_at_once(rank, size):
    groups = [dist.new_group() for _ in range(3)]

    def use(index):
        for step in range(20):
            array = np.arange(1 + 300 * step) * (index + 1) + rank
            work = dist.all_reduce(array, group=groups[index], async_op=step % 3 == 0)
            assert work is None or work.wait()
            assert_same(array, np.arange(len(array)) * (index + 1) * 2 + 1)

    in_threads(use, 3)


@on_each_rank(2, TRANSPORTS)
def test_threads_that_race_on_one_group_take_turns(rank, size):
    """Any two calls may be paired, so each rank's share of the sum says which call it was."""
    base = np.arange(2000) * 2**32

    def race(index):
        pairs = []
        for number in range(30 * index, 30 * index + 30):
            array = np.zeros(4000, int)[::2] if number % 2 else np.zeros(2000, int)
            array[:] = base + (number << 16 * rank)
            work = dist.all_reduce(array, async_op=number % 3 == 0)
            assert work is None or work.wait()
            assert_same(array, 2 * base + array[0])
            assert array[0] >> 16 * rank & 0xFFFF == number
            pairs.append(int(array[0]))
        return pairs

    ours, theirs = dist.all_gather_values(sorted(np.ravel(in_threads(race, 4)).tolist()))
    assert ours == theirs


@on_each_rank(2, TRANSPORTS)
def test_threads_send_and_receive_at_once(rank, size):
    def talk(index):
        tag, receives = divmod(index, 2)
        for step, length in enumerate([1, 90, 5000, 300_000, 17] * 8):
            if receives:
                assert_receives(noise(length, 1 - rank, tag, step), 1 - rank, tag)
            elif step % 3:
                dist.send(noise(length, rank, tag, step), 1 - rank, tag=tag)
            else:
                dist.isend(noise(length, rank, tag, step), 1 - rank, tag=tag).wait()

    work = dist.all_reduce(array := np.arange(300_000), async_op=True)
    in_threads(talk, 6)
    work.wait()
    assert_same(array, 2 * np.arange(300_000))


@on_each_rank(2, TRANSPORTS)
def test_threads_that_share_a_tag_get_each_message_once(rank, size):
    def talk(index):
        arrays = np.arange(200 * index, 200 * index + 200).reshape(200, 1)
        for array in arrays:
            dist.send(array, 1) if rank == 0 else dist.recv(array, 0)
        return arrays

    assert_same(np.sort(in_threads(talk, 4), axis=None), np.arange(800))


@on_each_rank(2, TRANSPORTS)
def test_threads_do_not_mix_up_their_object_lists(rank, size):
    def talk(index):
        for _ in range(10):
            objects = [index, *(noise(6000, index, part) for part in range(3))]
            dist.send_object_list(objects, 1) if rank == 0 else dist.recv_object_list(objects, 0)
            for part in range(3):
                assert_same(objects[1 + part], noise(6000, objects[0], part))

    in_threads(talk, 4)


@on_each_rank(2, TRANSPORTS)
def test_thousands_of_receives_may_be_posted(rank, size):
    arrays = np.arange(3000).reshape(-1, 1) * (1 - rank)
    if rank == 0:
        works = [dist.isend(arrays[tag], 1, tag=tag) for tag in reversed(range(3000))]
    else:
        works = [dist.irecv(arrays[tag], 0, tag=tag) for tag in range(3000)]
    eventually(lambda: all(work.is_completed() for work in works))
    assert_same(arrays.ravel(), np.arange(3000))


@pytest.mark.parametrize(("error", "started"), [(KeyboardInterrupt, True), (RuntimeError, False)])
def test_work_whose_thread_did_not_start_never_runs_later(error, started):
    def rank():
        output, start = np.zeros(2), threading.Thread.start

        def cut_short(thread):
            threading.Thread.start = start
            if started:
                start(thread)
            raise error

        threading.Thread.start = cut_short
        with pytest.raises(error):
            dist.all_gather_single(output, np.ones(2), async_op=True)
        dist.all_gather_single(output, np.full(2, 5.0))
        dist.barrier(async_op=True).wait()
        return output.tolist()

    assert dist.launch(rank, 1) == [[5, 5]]
