"""The data that the tests of collectives and messages send, and ways to check it."""

import os
import signal

import numpy as np
import pytest

import zmqdist as dist
from tests.jobs import TRANSPORTS, on_ranks

on_every_transport = pytest.mark.parametrize("transport", TRANSPORTS)


def check_on_ranks(size, check, transport=None):
    """Run `check(rank, size)` on every rank, for a test that has parameters of its own."""

    def play():
        check(dist.get_rank(), size)
        dist.barrier()

    on_ranks(size, play, transport=transport, timeout=30)


def noise(size, *seed):
    """Bytes that any rank can work out from the seed."""
    return np.frombuffer(np.random.default_rng([size, *seed]).bytes(size), np.uint8).copy()


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def assert_receives(expected, src, tag=0, group=None):
    array = np.zeros_like(expected)
    assert dist.recv(array, src, group, tag) == src
    assert_same(array, expected)


def interrupt(call, *arguments, group=None):
    """Make the call, and press Ctrl-C once it is waiting."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    detector = (group or dist.group.WORLD)._member.communicator.detector

    def interrupt_once(awaited, waited):  # in place of the check between two sleeps
        del detector.check
        os.kill(os.getpid(), signal.SIGALRM)
        return 0.0

    detector.check = interrupt_once
    with pytest.raises(KeyboardInterrupt):
        call(*arguments, group=group)
