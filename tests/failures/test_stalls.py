"""The warning for a job whose ranks all wait for each other."""

import logging
import sys
import threading
import time

import numpy as np
import pytest

import zmqdist as dist
from zmqdist.diagnostics import stalls


class Warnings(logging.Handler):
    def emit(self, record):
        sys.warnings_seen.append(record.getMessage())


def listen():
    sys.warnings_seen, stalls.WARNING_SECONDS, stalls._VALID_SECONDS = [], 0.5, 0.3
    logging.getLogger("zmqdist").addHandler(Warnings())


def take_warnings():
    seen, sys.warnings_seen = sys.warnings_seen, []
    return seen


@pytest.fixture(scope="module")
def ranks():
    with dist.start(4) as ranks:
        ranks.run(listen)
        yield ranks


def deadlock():
    rank, pair = dist.get_rank(), dist.new_group([1, 2], group_desc="pair")
    if rank == 0:
        return
    if rank == 1:
        threading.Timer(1.5, dist.send, (np.ones(1), 3, None, 7)).start()
        dist.recv(np.ones(1), 3, tag=5)
    if rank == 3:
        dist.recv(np.ones(1), tag=7)
        dist.send(np.ones(1), 1, tag=5)
    else:
        dist.barrier(pair)


def test_one_warning_names_each_ranks_call_and_line(ranks):
    ranks.run(deadlock)
    (warning,) = (each for seen in ranks.run(take_warnings) for each in seen)
    line = deadlock.__code__.co_firstlineno
    assert warning.splitlines()[1:] == [
        "  rank 0: its function has returned",
        f"  rank 1: recv from rank 3 with tag 5 on group 'world', at {__file__}:{line + 6}",
        f"  rank 2: barrier #1 on group 'pair', waiting for rank 1, at {__file__}:{line + 11}",
        f"  rank 3: recv from any rank with tag 7 on group 'world', at {__file__}:{line + 8}",
    ]


def test_waiting_for_a_rank_that_is_working_is_no_deadlock(ranks):
    def take_turns():
        for slow in (0, 1):
            time.sleep(0.9 * (dist.get_rank() == slow))
            dist.barrier()
        return take_warnings()

    assert ranks.run(take_turns) == [[]] * 4
