"""A message arrives whole or not at all, whether a call is interrupted or its rank exits."""

import logging
import os
import signal
import time

import numpy as np
import pytest

import zmqdist as dist
from tests.collectives.scenarios import assert_same, interrupt, noise
from tests.failures.interrupts import interrupt as raise_interrupt
from tests.failures.interrupts import with_handler
from tests.failures.sandbox import state_of
from tests.jobs import TRANSPORTS, on_each_rank, on_new_ranks
from tests.polling import eventually

MIB = 2**20


def _parcel(seed, size=MIB):
    return {"seed": seed, "arrays": [noise(size, seed, n) for n in range(3)] + [noise(5001, seed)]}


def _assert_is_parcel(received, seed, size=MIB):
    assert received["seed"] == seed
    for actual, expected in zip(received["arrays"], _parcel(seed, size)["arrays"], strict=True):
        assert_same(actual, expected)


class _Trap:
    """Unpickling it raises the errors in `pending`, one each time."""

    pending = ()

    def __reduce__(self):
        return _spring, ()


def _spring():
    if _Trap.pending:
        raise _Trap.pending.pop()


@on_each_rank(2, TRANSPORTS)
def test_an_object_stays_if_its_receive_is_interrupted_at_the_last_moment(rank, size):
    if rank == 0:
        for seed in range(3):
            dist.send_value(_parcel(seed, 10_000) | {"trap": _Trap()}, 1)
        return
    for error in (KeyboardInterrupt, TimeoutError):  # as a signal handler may raise
        _Trap.pending = [error]
        with pytest.raises(error):
            dist.recv_value(0)
    _assert_is_parcel(dist.recv_value(0), 0, 10_000)
    _Trap.pending = [SystemExit, SystemExit]  # an object that cannot be read must not stay
    with pytest.raises(SystemExit):
        dist.recv_value(0)
    _assert_is_parcel(dist.recv_value(0), 2, 10_000)


@on_each_rank(1)
def test_no_object_is_lost_at_any_moment_of_its_receive(rank, size):
    def receive():
        nonlocal received
        received = dist.recv_value(0)

    for moment in range(1, 80):
        received = None
        dist.send_value(_parcel(moment, 5000), 0)
        with_handler(receive, raise_interrupt, moment)
        _assert_is_parcel(received or dist.recv_value(0), moment, 5000)
        assert not dist.probe(timeout=0)


@on_each_rank(2)
def test_an_object_is_whole_if_either_end_is_interrupted_half_way(rank, size):
    side, pids = dist.new_group(), dist.all_gather_values(os.getpid())
    if rank == 0:
        interrupt(dist.send_value, _parcel(0), 1)
        dist.send(np.zeros(1), 1, side)
        os.kill(os.getpid(), signal.SIGSTOP)
        dist.send_value(_parcel(1), 1)
        return
    dist.recv(np.zeros(1), 0, side)
    eventually(lambda: state_of(pids[0]) == "T")
    try:
        interrupt(dist.recv_value, 0)
    finally:
        os.kill(pids[0], signal.SIGCONT)
    for seed in range(2):
        _assert_is_parcel(dist.recv_value(0), seed)


@on_each_rank(2, TRANSPORTS)
def test_a_receive_of_an_array_discards_all_of_an_object(rank, size):
    if rank == 0:
        for seed in range(2):
            dist.send_value(_parcel(seed, 6 * MIB if seed == 0 else 100), 1)
        return
    with pytest.raises(dist.MismatchError, match="sent an object"):
        dist.recv(np.empty(3), 0)
    _assert_is_parcel(dist.recv_value(0), 1, 100)
    assert not dist.group.WORLD._member.engine.unexpected(0)


@on_each_rank(2)
def test_a_small_array_does_not_keep_a_large_message(rank, size):
    if rank == 0:
        dist.send_value(_parcel(0), 1)
        return
    small = dist.recv_value(0)["arrays"][-1]
    while isinstance(small.base, np.ndarray):
        small = small.base
    assert small.nbytes == 5001


@on_each_rank(2)
def test_a_message_of_the_same_records_is_not_said_to_have_another_dtype(rank, size):
    if rank == 0:
        dist.send(np.zeros(2, "i1,f8"), 1)
        return
    with pytest.raises(dist.MismatchError, match=r"sent 2 elements of \[\('f0', 'i1'\)"):
        dist.recv(np.zeros(3, "i1,f8"), 0)


def test_unwaited_sends_outlast_their_ranks_return():
    def rank():
        me, side = dist.get_rank(), dist.new_group()
        if me == 0:
            direct = dist.empty(40_000, "uint8")
            direct[:] = noise(40_000)
            dist.irecv(np.empty(1), 1)  # neither this nor the send to rank 1 ever completes
            for array, to in [(direct, 1), (direct, 2), (noise(20 * MIB), 2), (noise(8 * MIB), 2)]:
                dist.isend(array, to, tag=len(array))
            return
        with pytest.raises(dist.PeerFailedError):  # rank 0 leaves its other groups at once
            dist.recv(np.empty(1), 0, side)
        if me == 1:
            return
        time.sleep(1.2)
        for size in (8 * MIB, 40_000, 20 * MIB):
            dist.recv(array := np.empty(size, np.uint8), 0, tag=size)
            assert_same(array, noise(size))

    on_new_ranks(3, rank)


def test_ranks_that_wait_for_a_leaving_rank_do_not_wait_for_its_timeout():
    def rank():
        me, pair, other = dist.get_rank(), dist.new_group([1, 2]), dist.new_group([0, 2])
        if me == 0:
            dist.isend(noise(8 * MIB), 1)
            dist.isend(noise(20 * MIB), 2, other)
            return
        if me == 2:
            with pytest.raises(dist.PeerFailedError, match="rank 0"):
                dist.barrier(other)  # which takes in the message, so that its sender can go
            dist.recv(array := np.empty(20 * MIB, np.uint8), 0, other)
            assert_same(array, noise(20 * MIB))
            with pytest.raises(dist.PeerFailedError, match="rank 0 .* left"):
                dist.recv(np.empty(1), 0)  # although rank 0 still waits for rank 1
        dist.barrier(pair)

    on_new_ranks(3, rank)


@on_each_rank(2)
def test_a_rank_says_so_if_nobody_takes_its_last_sends(rank, size):
    group, said = dist.new_group(), []
    if rank == 0:
        logger = logging.getLogger("zmqdist.process_group.communicator")
        logger.addFilter(record := lambda entry: said.append(entry.getMessage()))
        group._member.communicator.set_timeout(0.05)
        dist.isend(noise(8 * MIB), 1, group)
        dist.destroy_process_group(group)
        logger.removeFilter(record)
        assert "its last messages to rank 1 are lost" in said[0]
