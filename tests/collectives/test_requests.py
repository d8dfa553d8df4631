"""Requests that meet signals, callbacks, forks and timeouts, and the memory that they may touch."""

import asyncio
import contextlib
import os
import signal
import threading
import time
import warnings

import numpy as np
import pytest

import zmqdist as dist
from tests.collectives.scenarios import (
    assert_receives,
    assert_same,
    check_on_ranks,
    interrupt,
    noise,
)
from tests.jobs import TRANSPORTS, on_each_rank, on_new_ranks, options_for
from tests.polling import eventually


@contextlib.contextmanager
def alarms(handler, seconds, repeat=False):
    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, seconds, seconds * repeat)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def impatient_group(seconds):
    group = dist.new_group()
    group._member.communicator.detector.seconds = seconds  # forming it may take longer than this
    return group


@on_each_rank(2)
def test_an_interrupted_call_that_was_queued_never_touches_its_array(rank, size):
    group, first, second = dist.new_group(), np.ones(3), np.ones(3)
    if rank == 0:
        group._member.communicator._serve = lambda: None  # or that might get the interrupt
        dist.all_reduce(first, group=group, async_op=True)
        interrupt(dist.all_reduce, second, group=group)
        second[:] = 100
    dist.barrier()
    if rank == 1:
        with pytest.raises(dist.PeerFailedError, match="rank 0"):
            dist.all_reduce(first, group=group)
            dist.all_reduce(second, group=group)
    dist.barrier()
    assert second.tolist() == [[100, 1][rank]] * 3


@on_each_rank(2)
def test_a_calls_own_timeout_counts_from_the_call_although_it_is_queued(rank, size):
    group = dist.new_group(timeout=60)
    if rank == 0:
        dist.all_reduce(np.ones(1), group=group, async_op=True)
        with pytest.raises(dist.DistTimeoutError, match=r"barrier.* 0.2 s: rank 1 did not"):
            dist.monitored_barrier(group, timeout=0.2)


@on_each_rank(2)
def test_awaiting_a_receive_times_out_as_waiting_does(rank, size):
    async def receive():
        await dist.irecv(np.ones(1), 1, group).get_future()

    group = impatient_group(0.2)
    if rank == 0:
        with pytest.raises(dist.DistTimeoutError, match="rank 1 did not arrive"):
            asyncio.run(receive())


@on_each_rank(2, TRANSPORTS)
def test_a_signal_handler_may_send_in_the_middle_of_a_send(rank, size):
    sent, small, send = [], noise(16), dist.send  # loaded before the first alarm
    busy = threading.Lock()

    def send_another(*_):
        if not busy.acquire(blocking=False):  # a full ring would nest these without limit
            return
        with contextlib.suppress(dist.DistBackendError):  # ZeroMQ may refuse
            send(small, 1, tag=1)
            sent.append(1)
        busy.release()

    if rank == 0:
        with alarms(send_another, 0.002, repeat=True):
            for index in range(300):
                dist.send(noise(40_000, index), 1)
        dist.send(np.array([len(sent)]), 1, tag=2)
        return
    for index in range(300):
        time.sleep(0.02 * (index % 50 == 0))
        assert_receives(noise(40_000, index), 0)
    dist.recv(count := np.array([0]), 0, tag=2)
    assert count[0] > 0
    for _ in range(count[0]):
        assert_receives(small, 0, tag=1)


@pytest.mark.parametrize("threshold", ["64 KiB", 0])
def test_a_signal_handler_may_destroy_the_group_in_the_middle_of_a_call(threshold):
    def check(rank, size):
        for turn in range(20):
            options = options_for(timeout=30)
            options.shm_threshold = threshold
            group = dist.new_group(pg_options=options)
            seconds = 0.003 + 0.00037 * turn if rank == 0 else 60
            with (
                pytest.raises(dist.DistBackendError, match=r"destroyed|rank 0 .* left"),
                alarms(lambda *_, group=group: dist.destroy_process_group(group), seconds),
            ):
                while True:
                    dist.all_reduce(np.zeros(1000), group=group)

    check_on_ranks(2, check)


@on_each_rank(2, TRANSPORTS)
def test_a_view_of_some_fields_leaves_the_others_alone(rank, size):
    def table(owner):
        rows = np.zeros(500, [("x", "f8"), ("id", "i4"), ("y", "f4"), ("last", "u1")])
        for number, name in enumerate(rows.dtype.names):
            rows[name] = 10 * owner + number
        return rows

    for call in (
        lambda view: dist.broadcast(view, 0),
        lambda view: dist.recv(view, 0) if rank else dist.send(view, 1),
        lambda view: dist.scatter(view, None if rank else [view, view]),
    ):
        rows, expected = table(rank), table(rank)
        expected["x"], expected["y"] = 0, 2
        call(rows[["x", "y"]])
        assert_same(rows, expected)


@on_each_rank(2)
def test_outputs_must_not_overlap_but_may_interleave(rank, size):
    own, buffer, columns = np.full(4, rank), np.zeros(8, int), np.zeros((4, 2), int)
    for outputs in ([buffer[:4]] * 2, [buffer[:4], buffer[3:7]], [buffer[::2], buffer[4:]]):
        for call in (
            lambda outputs: dist.all_gather(outputs, own),
            lambda outputs: dist.gather(own, outputs, rank),
            lambda outputs: dist.all_to_all(outputs, [own, own]),
        ):
            with pytest.raises(ValueError, match="the outputs overlap"):
                call(outputs)
    dist.all_gather(list(columns.T), own)
    assert columns.tolist() == [[0, 1]] * 4


@on_each_rank(2)
def test_a_forked_child_cannot_wait_for_its_parents_work(rank, size):
    warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
    group = dist.new_group()
    if rank == 0:
        works = [dist.barrier(group, async_op=True), dist.irecv(np.ones(1), 1, group)]
        if not (child := os.fork()):
            refused = 0
            for work in works:
                for wait in (work.wait, work.is_completed, work.get_future().wait):
                    try:
                        wait()
                    except dist.DistBackendError as error:
                        refused += "forked child" in str(error)
            os._exit(refused)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 6
    dist.barrier()
    if rank == 0:
        assert all(work.wait() for work in works)
    else:
        dist.barrier(group)
        dist.send(np.ones(1), 0, group)


@on_each_rank(3)
def test_thousands_of_receives_are_matched_in_order_whichever_source_sends_first(rank, size):
    if rank == 0:
        arrays = np.zeros((2, 3000, 1), int)
        works = [dist.irecv(row, 1 + i) for i, rows in enumerate(arrays) for row in rows]
    for source in (2, 1):
        dist.barrier()
        for index in range(3000 * (rank == source)):
            dist.send(np.array([source * index]), 0)
    if rank == 0:
        assert all(work.wait() for work in works)
        assert_same(arrays[..., 0], np.outer([1, 2], np.arange(3000)))


@on_each_rank(2, TRANSPORTS)
def test_a_receive_that_fails_names_the_tags_that_are_waiting(rank, size):
    hint = "a message with tag 1 from rank 0 is waiting"
    late, leaving = dist.new_group(), dist.new_group()
    if rank == 0:
        dist.send(np.ones(1), 1, late, tag=1)
        dist.send(np.ones(1), 1, leaving, tag=1)
        dist.destroy_process_group(leaving)
    dist.barrier()
    if rank == 1:
        late._member.communicator.detector.seconds = 0.2
        with pytest.raises(dist.DistTimeoutError, match=f"recv with tag 2 .*{hint}"):
            dist.recv(np.ones(1), 0, late, tag=2)
        with pytest.raises(dist.PeerFailedError, match=hint):
            dist.recv(np.ones(1), 0, leaving, tag=2)


@pytest.mark.parametrize(("size", "transport"), [(2, None), (3, None), (2, "zmq")])
def test_ranks_that_all_send_first_get_through_at_any_size(size, transport):
    def check(rank, size):
        for tag in range(3):
            dist.send(noise(20_000_000, rank, tag), (rank + 1) % size, tag=tag)
        for tag in reversed(range(3)):
            assert_receives(noise(20_000_000, (rank - 1) % size, tag), (rank - 1) % size, tag)

    check_on_ranks(size, check, transport=transport)


@on_each_rank(2)
def test_work_moves_on_while_nobody_waits_or_polls(rank, size):
    total, inbox = np.full(300_000, rank + 1), np.zeros(3_000_000, np.uint8)
    for pause in (0, 0.3):  # the second time, the background thread has gone idle
        time.sleep(pause)
        expected = noise(len(inbox), 1 - rank, int(10 * pause))
        total[:] = rank + 1
        works = [
            dist.all_reduce(total, async_op=True),
            dist.irecv(inbox, 1 - rank),
            dist.isend(noise(len(inbox), rank, int(10 * pause)), 1 - rank),
        ]
        eventually(lambda expected=expected: total[-1] == 3 and (inbox == expected).all())
        assert all(work.wait() for work in works)


@on_each_rank(2)
def test_work_moves_on_after_a_long_run_of_prompt_waits(rank, size):
    for length in (100_000, 300_000):  # under and over the size that is taken over at once
        until = time.monotonic() + 0.1  # by when the background thread looks least often
        while dist.broadcast_value(time.monotonic() < until):
            dist.barrier(async_op=True).wait()
        total = np.full(length, rank + 1)
        work = dist.all_reduce(total, async_op=True)
        eventually(lambda total=total: (total == 3).all())
        assert work.wait()


def test_small_objects_take_one_round():
    def rank():
        me, before = dist.get_rank(), dist.transport_stats()["mailbox"]["calls"]
        assert dist.broadcast_value({"a": me}, 1) == {"a": 1}
        assert dist.all_gather_values(range(me)) == [range(0), range(1)]
        dist.gather_object(me, gathered := [None, None], 1)
        dist.scatter_object_list(share := [None], ["x", "y"])
        assert (gathered, share) == [([None, None], ["x"]), ([0, 1], ["y"])][me]
        return dist.transport_stats()["mailbox"]["calls"] - before

    assert on_new_ranks(2, rank) == [4, 4]


def test_a_receive_posted_during_a_check_gets_what_a_departed_rank_sent():
    def rank():
        if dist.get_rank() == 1:
            dist.send(np.array([7]), 0)
            return
        engine, detector = (
            dist.group.WORLD._member.engine,
            dist.group.WORLD._member.communicator.detector,
        )
        eventually(detector.gone)
        array, works = np.array([0]), []

        def post_after_the_poll(gone):  # as another thread might
            del detector._check_collectives
            works.append(engine.irecv(array, 1, None, 0))
            return 1.0

        dist.group.WORLD._member.communicator._serve = lambda: None
        detector._check_collectives = post_after_the_poll
        detector.check(None, 0)
        assert works[0].wait()
        assert array[0] == 7

    on_new_ranks(2, rank)


@on_each_rank(2)
def test_an_interrupt_while_a_group_closes_still_tells_the_others(rank, size):
    group = dist.new_group()
    if rank == 0:
        group._member.communicator._serve = lambda: None
        dist.barrier(group, async_op=True)
        interrupt(lambda group: group._member.close(), group=group)
    dist.barrier()
    if rank == 1:
        with pytest.raises(dist.PeerFailedError, match="rank 0"):
            dist.recv(np.ones(1), 0, group)
