"""Sends and receives that meet an exit, an interrupt, a slow rank or a timeout."""

import os
import resource
import threading
import time

import numpy as np
import pytest

import zmqdist as dist
from tests.collectives.scenarios import (
    assert_receives,
    interrupt,
    noise,
    on_every_transport,
)
from tests.failures.sandbox import all_gone
from tests.jobs import TRANSPORTS, on_each_rank, on_new_ranks
from tests.polling import eventually

INTAKE = 16 * 2**20  # what a waiting rank takes in from a blocked sender that it does not wait for


def _send_and_exit():
    rank, lengths = dist.get_rank(), [8, 1000, 0, 3000]
    if rank == 1:
        for tag, length in enumerate(lengths):
            dist.send(noise(length, tag), 0, tag=tag)
    elif rank == 2:
        dist.isend(noise(3_000_000), 0)
        dist.destroy_process_group()
    else:
        eventually(lambda: 1 in dist.group.WORLD._member.communicator.detector.gone())
        for tag, length in reversed(list(enumerate(lengths))):
            assert_receives(noise(length, tag), 1, tag)
        assert_receives(noise(3_000_000), 2)
        with pytest.raises(dist.PeerFailedError, match="rank 1"):
            dist.recv(np.zeros(1), 1)


@on_every_transport
def test_what_a_rank_sent_before_it_left_still_arrives(transport):
    assert on_new_ranks(3, _send_and_exit, transport=transport) == [None] * 3


def _leave_half_a_message_before_a_whole_one():
    rank, pids = dist.get_rank(), dist.all_gather_values(os.getpid())
    if rank == 1:
        threading.Timer(0.3, dist.group.WORLD._member.abort).start()
        with pytest.raises(dist.DistError):
            dist.send_value(bytes(2 * INTAKE), 0)
    elif rank == 2:
        dist.send_value("whole", 0)
    else:
        eventually(lambda: all_gone(pids[1:]))
        with pytest.raises(dist.PeerFailedError):
            dist.barrier()
        assert dist.recv_value() == "whole"


def test_after_a_failure_half_a_message_does_not_hide_a_whole_one():
    on_new_ranks(3, _leave_half_a_message_before_a_whole_one)


def _leave_a_payload_in_zeromq():
    if dist.get_rank() == 1:
        dist.send(noise(100), 0)
        dist.destroy_process_group()
        return
    zmq, until = dist.group.WORLD._member.communicator._zmq, time.monotonic() + 0.4
    take = zmq._take
    zmq._take = lambda label: take(label) if time.monotonic() > until else None
    assert_receives(noise(100), 1)


def test_a_payload_that_zeromq_delivers_after_its_sender_has_left_is_awaited():
    assert on_new_ranks(2, _leave_a_payload_in_zeromq, transport="zmq") == [None, None]


@on_each_rank(2)
def test_an_interrupted_receive_takes_no_message(rank, size):
    array = np.zeros(9, np.uint8)
    if rank == 1:
        interrupt(dist.recv, array, 0)
    dist.barrier()
    dist.send(noise(9), 1) if rank == 0 else assert_receives(noise(9), 0)
    assert not array.any()


@on_each_rank(2)
def test_calls_interrupted_half_way_let_go_of_their_arrays(rank, size):
    side, array = dist.new_group(), noise(5_000_000)
    if rank == 0:
        # With no background thread, the rest moves only once this rank waits on the group again.
        dist.group.WORLD._member.communicator._serve = lambda: None
        interrupt(dist.send, array, 1)
        array[:] = 0
        dist.barrier(side)
        dist.barrier(side)
    else:
        dist.barrier(side)
        interrupt(dist.recv, array, 0)
        array[:] = 0
        dist.barrier(side)
        assert_receives(noise(5_000_000), 0)
        assert not array.any()


@on_each_rank(4, TRANSPORTS, timeout=10)
def test_blocked_sends_reach_ranks_that_wait_for_something_else(rank, size):
    """Each odd rank sends to a rank that is waiting for the other odd rank."""
    large, small = noise(3_000_000), noise(8)
    for late in range(size):  # whichever rank closes the cycle
        time.sleep(0.05 * (rank == late))
        if rank % 2:
            dist.send(large, (rank + 1) % size)
            dist.send(small, rank - 1)
        else:
            assert_receives(small, rank + 1)
            assert_receives(large, (rank - 1) % size)
        dist.barrier()


@on_each_rank(4, TRANSPORTS, timeout=10)
def test_a_blocked_send_reaches_a_rank_that_waits_in_a_collective(rank, size):
    array = noise(3_000_000)
    if rank == 0:
        dist.send(array, 1)
    dist.barrier()
    if rank == 1:
        assert_receives(array, 0)


@on_each_rank(3)
def test_a_stuck_sender_holds_back_the_rank_that_feeds_it(rank, size):
    array = noise(INTAKE // 4)
    if rank == 0:
        for _ in range(25):
            dist.send(array, 1)
    elif rank == 1:
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        dist.send(array, 2)
        assert 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) < 2 * INTAKE
        for _ in range(25):
            assert_receives(array, 0)
    else:
        time.sleep(0.8)
        assert_receives(array, 1)


@on_each_rank(3)
def test_a_timeout_ignores_other_traffic_and_yields_to_an_explicit_one(rank, size):
    groups = [dist.new_group(timeout=30) for _ in range(3)]
    array = np.zeros(1)
    for group in groups:
        group._member.communicator.detector.seconds = (
            0.2  # forming a group may take longer than this
        )
    if rank == 0:
        assert dist.irecv(array, 1, groups[0]).wait(30)
        with pytest.raises(dist.DistTimeoutError, match="rank 1 did not arrive"):
            dist.recv(array, 1, groups[1])
        with pytest.raises(dist.DistTimeoutError, match="rank 1 did not arrive"):
            dist.irecv(array, 1, groups[2]).get_future().then(lambda done: done.value()).wait()
    elif rank == 1:
        time.sleep(0.5)
        dist.send(array, 0, groups[0])
    else:
        with pytest.raises(dist.DistTimeoutError):
            for _ in range(100_000):
                dist.isend(array, 0, groups[1], tag=1).wait(30)
                time.sleep(0.001)
