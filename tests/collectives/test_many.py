"""Limits that only large groups or long queues reach, brought within reach of a quick test."""

import signal
import threading
import weakref

import numpy as np
import pytest

import zmqdist as dist
from shm import _core
from tests.collectives.scenarios import assert_same, noise
from tests.jobs import on_each_rank, options_for
from tests.polling import eventually
from tests.shm.lone import lone_engine
from zmqdist.host.process import Process
from zmqdist.process_group.failure_detector import FailureDetector
from zmqdist.transports.zmq import ZmqTransport
from zmqdist.wire import endpoint as endpoints


@on_each_rank(3)
def test_object_calls_need_no_room_for_each_rank_in_the_mailbox(rank, size):
    group = dist.new_group(pg_options=options_for(mailbox=32))
    values = [[noise(40_000, r)] * 2 + [noise(5000 + r)] * r for r in range(size)]
    gathered = dist.gather_values(values[rank], 1, group) or values
    for actual, expected in zip(gathered, values, strict=True):
        assert_same(np.concatenate(actual), np.concatenate(expected))
    assert_same(dist.scatter_values(values, 2, group)[-1], values[rank][-1])
    with pytest.raises(dist.DistBackendError, match="rank 2 could not pickle"):
        dist.gather_values(threading.Lock() if rank == 2 else 1, 0, group)
    with pytest.raises(dist.MismatchError, match=r"rank 2 passed float64\[3, 4, 5, 2\], op=SUM"):
        dist.all_reduce(np.zeros((3, 4, 5, rank)), group=group)


def test_the_highest_rank_sends_through_zeromq():
    transport = ZmqTransport(511, [endpoints.private()] * 512)
    try:
        transport.send_message(511, 7, noise(100))
        assert_same(transport.receive_message(511, 7, lambda *_: None), noise(100))
    finally:
        transport.close(flush=False)


def test_a_failure_record_can_blame_every_other_rank():
    ranks = tuple(range(60_000, 60_512))
    with lone_engine(0, 512) as engine:
        detector = FailureDetector("g", 0, ranks, [Process.current()] * 512, 0, weakref.WeakSet())
        detector.begin(engine, engine.end)
        engine.barrier(True)
        detector.check(None, 0)
        assert isinstance(detector.failure, dist.DistTimeoutError)
        assert detector.failure.ranks == detector._record_of(0).ranks == list(ranks[1:])


@on_each_rank(3)
def test_a_check_costs_the_same_however_many_requests_are_pending(rank, size):
    group, described = dist.new_group(), []
    if rank == 2:
        dist.destroy_process_group(group)
    if rank != 0:
        return
    for _ in range(3000):
        dist.irecv(np.empty(1), 1, group)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_core, "details", lambda r, d=_core.details: described.append(r) or d(r))
        detector = group._member.communicator.detector
        eventually(detector.gone)
        detector.check(None, 0)
    assert 0 < len(described) < 100


@on_each_rank(2)
def test_a_long_queue_of_collectives_times_out_or_is_drained(rank, size):
    group, arrays = dist.new_group(), np.arange(30_000).reshape(-1, 1)
    if rank == 0:
        works = [dist.barrier(group, async_op=True) for _ in arrays]
        works.append(dist.barrier(group, async_op=True, timeout=0.3))
        assert len(group._member.engine.queued()) == 2
        with pytest.raises(dist.DistTimeoutError, match="after 0.3 s: rank 1 did not arrive"):
            works[-1].wait()
    works = [dist.all_reduce(array, async_op=True) for array in arrays]
    while works:
        assert works.pop(dist.wait_any(works)).is_completed()
    assert_same(arrays[:, 0], 2 * np.arange(30_000))


@on_each_rank(2)
def test_a_signal_handler_may_wait_for_collectives_behind_the_one_it_interrupts(rank, size):
    side, arrays, works, refusals = dist.new_group(), np.ones((3, 1)), [], []

    def start_more():
        eventually(dist.group.WORLD._member.engine.head)
        works[:] = [dist.all_reduce(array, async_op=True) for array in arrays[1:]]
        signal.pthread_kill(threading.main_thread().ident, signal.SIGALRM)

    def handler(*_):
        dist.barrier(side)
        try:
            dist.wait_all(works)
        except dist.DistBackendError as error:
            refusals.append(str(error))

    signal.signal(signal.SIGALRM, handler)
    # The second call has steps in Python, which cannot be taken until the handler has returned.
    for call in (lambda: dist.all_reduce(arrays[0]), lambda: dist.all_gather_values(noise(10**5))):
        if rank == 0:
            threading.Thread(target=start_more).start()
            call()
        else:
            dist.barrier(side)
            call()
            works[:] = [dist.all_reduce(array, async_op=True) for array in arrays[1:]]
        dist.wait_all(works)
    assert arrays.tolist() == [[2], [4], [4]]
    assert len(refusals) == (rank == 0) and all("inside another" in each for each in refusals)
