"""Callbacks of futures, which all share their group's one background thread."""

import itertools
import threading
import time

import numpy as np
import pytest

import zmqdist as dist
from tests.collectives.scenarios import check_on_ranks
from tests.jobs import TRANSPORTS, on_each_rank, on_new_ranks, options_for


@on_each_rank(2, TRANSPORTS)
def test_a_callback_may_wait_for_later_work_and_then_start_more(rank, size):
    side, arrays = dist.new_group(), [np.full(3000, rank + n) for n in range(4)]

    def wait_and_go_on(_):
        started.wait()
        assert dist.wait_any([later]) == 0
        assert later.get_future().then(lambda done: done.value()[0][0]).wait() == 3
        dist.all_reduce(arrays[2])

    started = threading.Event()
    if rank == 1:
        dist.barrier(side)  # so that rank 0's first call is pending when it gets its callback
    first = dist.all_reduce(arrays[0], async_op=True)
    if rank == 0:
        chained = first.get_future().then(wait_and_go_on)
    later = dist.all_reduce(arrays[1], async_op=True)
    started.set()
    if rank == 0:
        dist.barrier(side)
        chained.wait()
    else:
        wait_and_go_on(first.wait())
    dist.all_reduce(arrays[3])
    assert [array[-1] for array in arrays] == [1, 3, 5, 7]


@on_each_rank(2)
def test_a_callback_that_is_attached_after_a_later_call_starts_no_collective(rank, size):
    side, arrays = dist.new_group(), [np.array([n]) for n in (1, 10, 100)]
    if rank == 1:
        dist.barrier(side)
    first, second = (dist.all_reduce(array, async_op=True) for array in arrays[:2])
    if rank == 1:
        first.wait()  # so here the callback runs at once, and on rank 0 ahead of the second call
    future = first.get_future()
    refused = [
        each.then(lambda _: dist.all_reduce(arrays[2])) for each in (future, future.then(id))
    ]
    harmless = future.then(lambda done: int(done.value()[0][0]))
    if rank == 0:
        dist.barrier(side)
    for each in refused:
        with pytest.raises(dist.DistBackendError, match="attached after a later call"):
            each.wait()
    second.wait()
    dist.all_reduce(arrays[2])
    assert [array[0] for array in arrays] == [2, 20, 200] and harmless.wait() == 2


@on_each_rank(2)
def test_a_callback_of_other_work_is_never_paired_with_a_call_that_overtakes_it(rank, size):
    def add_up(number):
        with pytest.raises(dist.MismatchError, match="from a callback that races"):
            dist.all_reduce(np.array([number]))

    side = dist.new_group()
    if rank == 0:
        work = dist.isend(np.ones(1), 1, side, tag=2)
        work.wait()  # so its callback runs at once, and the peer's only after the call below
    else:
        work = dist.irecv(np.ones(1), 0, side)
    future = work.get_future().then(lambda _: rank or add_up(100))
    if rank == 0:
        dist.send(np.ones(1), 1, side)
    else:
        add_up(10)
    future.wait()


@on_each_rank(2)
def test_a_chain_may_start_collectives_only_in_the_order_of_attachment(rank, size):
    def add_up(number):
        return lambda _: dist.all_reduce_value(number)

    future = dist.barrier(async_op=True).get_future()
    if rank == 1:
        future.wait()
    first = future.then(add_up(1))
    second, branch = first.then(add_up(10)), future.then(add_up(100))
    with pytest.raises(dist.DistBackendError, match="attached after a later call or callback"):
        second.then(add_up(1000)).wait()
    assert [each.wait() for each in (first, second, branch)] == [2, 20, 200]


@pytest.mark.parametrize("size", [1, 2])
def test_a_callback_may_attach_itself_again_any_number_of_times(size):
    def check(rank, size):
        sums, finished = [], threading.Event()

        def go_on(_):
            if len(sums) == 1200:  # beyond Python's limit on recursion
                return finished.set()
            sums.append(np.array([len(sums)]))
            future = dist.all_reduce(sums[-1], async_op=True).get_future()
            assert future.then(lambda done: done.done()).wait()
            return future.then(go_on)

        go_on(None)
        assert finished.wait(25)
        assert np.concatenate(sums).tolist() == list(range(0, 1200 * size, size))

    check_on_ranks(size, check)


def _after_receive(tag, callback, group=None):
    return dist.irecv(np.array([-1]), 1, group, tag).get_future().then(callback)


def _send_tags(*tags, group=None):
    dist.barrier()  # the callbacks have been attached
    for index, tag in enumerate(tags):
        dist.send(np.array([index]), 0, group, tag)


@on_each_rank(2)
def test_hundreds_of_callbacks_may_each_receive_more(rank, size):
    def receive_body(header):
        dist.recv(body := np.array([-1]), 1, tag=1)
        return int(body[0] - header.value()[0][0])

    if rank == 1:
        _send_tags(*[0] * 600, *[1] * 600)
        return
    futures = [_after_receive(0, receive_body) for _ in range(600)]
    dist.barrier()
    assert [future.wait() for future in futures] == [600] * 600


@on_each_rank(2)
def test_hundreds_of_callbacks_may_each_wait_for_the_next_receive(rank, size):
    if rank == 1:
        _send_tags(*[0] * 600)
        return
    works = [dist.irecv(np.array([-1]), 1) for _ in range(600)]
    futures = [
        work.get_future().then(lambda _, following=following: following.wait())
        for work, following in itertools.pairwise(works)
    ]
    dist.barrier()
    assert all(future.wait() for future in futures)


@on_each_rank(2)
def test_a_callback_may_wait_for_an_earlier_one(rank, size):
    if rank == 1:
        _send_tags(0, 1, 2)
        return
    first = _after_receive(0, lambda _: dist.recv(np.array([-1]), 1, tag=2))
    second = _after_receive(1, lambda _: first.wait())
    dist.barrier()
    assert second.wait() == 1


@on_each_rank(2)
def test_the_callbacks_of_two_receives_may_each_call_a_collective(rank, size):
    group = dist.new_group()
    if rank == 1:
        _send_tags(0, 1, group=group)
        for _ in range(2):
            time.sleep(0.05)
            dist.barrier(group)
        return
    futures = [_after_receive(tag, lambda _: dist.barrier(group), group) for tag in (0, 1)]
    dist.barrier()
    assert [future.wait() for future in futures] == [None, None]


@on_each_rank(2)
def test_a_callback_that_waits_for_itself_times_out(rank, size):
    group = dist.new_group()
    if rank == 1:
        _send_tags(0, group=group)
        return

    def wait_for_itself(_):
        group._member.communicator.detector.seconds = 0.1
        future.wait()

    future = _after_receive(0, wait_for_itself, group)
    dist.barrier()
    with pytest.raises(dist.DistTimeoutError, match="cannot complete"):
        future.wait()


@pytest.mark.parametrize("stuck", ["collective", "receive"])
def test_a_callback_that_never_returns_times_out_the_calls_behind_it(stuck):
    def check(rank, size):
        group = dist.new_group(pg_options=options_for("zmq", 30))  # whose steps need the thread
        inside, released = threading.Event(), threading.Event()

        def start():
            if stuck == "collective":
                return dist.barrier(group, async_op=True)
            return (dist.isend if rank else dist.irecv)(np.ones(1), 1 - rank, group)

        if rank == 0:
            start().get_future().then(lambda _: (inside.set(), released.wait()))
        dist.barrier()
        if rank == 0:
            inside.wait()
            group._member.communicator.detector.seconds = 0.3
        else:
            start().wait()
        dist.barrier()
        with pytest.raises(dist.DistBackendError, match=["a callback of", "rank 0"][rank]):
            dist.all_reduce(np.ones(1), group=group, async_op=True).wait()
        released.set()

    check_on_ranks(2, check)


def test_a_rank_exits_only_once_its_callbacks_have_returned(tmp_path):
    def rank():
        group, inside = dist.new_group(), threading.Event()

        def slow(_):
            inside.set()
            time.sleep(1.5)
            (tmp_path / "returned").touch()

        if dist.get_rank() == 1:
            _send_tags(0, group=group)
            return
        _after_receive(0, slow, group)
        dist.barrier()
        inside.wait()

    on_new_ranks(2, rank)
    assert (tmp_path / "returned").exists()
