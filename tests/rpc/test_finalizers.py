"""The garbage collector runs `__del__` on any thread, in the middle of whatever RPC is doing."""

import contextlib
import gc
import os
import random
import signal
import sys
import threading
import time

import numpy as np
import pytest

import zmqdist as dist
from tests.failures.interrupts import moments, with_handler
from tests.polling import eventually
from tests.rpc.workers import leftovers, on_workers
from zmqdist import rpc
from zmqdist.rpc.core import reentry

LARGE = 30_000  # elements, which travel in a loan
collects_often = pytest.mark.skipif(
    "t" in sys.abiflags, reason="its collector ignores the threshold"
)


@contextlib.contextmanager
def finalizing_everywhere(action, most=150):
    """Collects garbage at nearly every allocation. Some of its finalizers call `action`."""
    chance, thresholds, errors, left = random.Random(0), gc.get_threshold(), [], [most]

    class Garbage:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            if left[0] > 0:
                if chance.random() < 0.05:
                    left[0] -= 1
                    try:
                        action()
                    except Exception as error:
                        errors.append(repr(error))
                Garbage()

    gc.set_threshold(1, 1, 1)
    Garbage()
    try:
        yield lambda: left[0] > 0, errors
    finally:
        left[0] = 0
        gc.collect()
        gc.set_threshold(*thresholds)


def nested(worker):
    return rpc.rpc_sync(worker, abs, (-1,))


def keep_busy(futures=None):
    """Calls in both directions, so that every part of this worker's RPC runs."""
    started = [rpc.rpc_async(worker, nested, (0,)).then(rpc.Future.value) for worker in (0, 1)]
    if futures is not None:
        first = rpc.rpc_async(1, abs, (-1,), timeout=0)
        futures[:] = first, first.then(rpc.Future.value)
    assert rpc.wait_all(started) == [1, 1]
    assert rpc.remote(0, np.ones, (LARGE,)).rpc_sync().sum() == LARGE


@collects_often
def test_calls_that_do_not_wait_work_in_any_finalizer():
    def check():
        sent, elsewhere = [], rpc.remote(1, int, ("7",))

        def action():
            array = np.full(LARGE if len(sent) % 2 else 3, len(sent))
            sent.append(
                (
                    array.sum() + 7,
                    rpc.rpc_async(0, lambda a, r: a.sum() + r.to_here(), (array, elsewhere)),
                    rpc.remote(1, lambda a, r: a.sum() + r.to_here(), (array, rpc.RRef(7))),
                )
            )
            array[:] = -1

        with finalizing_everywhere(action, most=80) as (goes_on, errors):
            while goes_on():
                keep_busy()
        assert not errors
        eventually(lambda: len(sent) == 80)
        assert all(total == future.wait() == rref.to_here() for total, future, rref in sent)
        sent.clear()
        elsewhere = None
        assert not leftovers([0, 1])

    on_workers(2, check)


@pytest.mark.parametrize("wait", ["rpc_sync", "a new future", "the program's futures"])
@collects_often
def test_a_wait_in_a_finalizer_ends_or_is_refused(wait):
    def check():
        futures, results = [], []
        action = {
            "rpc_sync": lambda: results.append(rpc.rpc_sync(1, nested, (0,), timeout=0)),
            "a new future": lambda: results.append(rpc.rpc_async(0, nested, (1,), {}, 0).wait()),
            "the program's futures": lambda: results.extend(rpc.wait_all(futures)),
        }[wait]
        with finalizing_everywhere(action) as (goes_on, errors):
            while goes_on():
                keep_busy(futures)
        assert set(results) == {1}
        assert [error for error in errors if "has interrupted" not in error] == []

    on_workers(2, check)


promises = []


@rpc.functions.async_execution
def promise():
    promises.append(future := rpc.Future())
    return future


def keep_promises_in_finalizers():
    futures = [rpc.rpc_async(0, promise) for _ in range(100)]
    eventually(lambda: len(promises) == 100)
    with finalizing_everywhere(lambda: promises.pop().set_result(5), 100) as (goes_on, errors):
        while goes_on():
            keep_busy()
    assert rpc.wait_all(futures) == [5] * 100 and not errors


@collects_often
def test_a_finalizer_may_complete_the_future_that_a_handler_returned():
    on_workers(2, keep_promises_in_finalizers)


class CallsBack:
    def __del__(self):
        rpc.rpc_sync(0, note_freed)


freed = threading.Event()


def note_freed():
    freed.set()


def drop_an_object_that_calls_back():
    rpc.remote(1, CallsBack)
    eventually(freed.is_set)  # without the GIL, only a thread that runs frees what it has made


def test_the_finalizer_of_an_rrefs_object_may_wait_for_a_call():
    on_workers(2, drop_an_object_that_calls_back)


gate = threading.Event()


def pass_the_gate():
    return gate.wait(30)


def wait_for_a_later_callback():
    chained = []
    future = rpc.rpc_async(0, pass_the_gate)
    waiting = future.then(lambda _: chained[0].wait())
    chained.append(future.then(rpc.Future.value))
    gate.set()
    with pytest.raises(RuntimeError, match="has interrupted"):
        waiting.wait()
    assert chained[0].wait() is True


def test_a_wait_for_what_the_same_thread_is_delivering_is_refused():
    on_workers(2, wait_for_a_later_callback)


@pytest.mark.parametrize("call", [rpc.rpc_sync, rpc.rpc_async])
def test_waiting_for_all_calls_from_inside_one_ends_or_is_refused(call):
    def check():
        def handler():
            try:
                dist.sync_rpc()
            except RuntimeError as error:
                assert "has interrupted" in str(error)

        def outer():
            call(0, abs, (1,), timeout=0)

        outer()
        for at in moments(with_handler(outer), 12, "all calls"):
            with_handler(outer, handler, at)

    on_workers(2, check)


def test_postponed_calls_outlast_a_callee_that_takes_no_more():
    def check():
        futures, callee = [], rpc.rpc_sync(1, os.getpid)
        os.kill(callee, signal.SIGSTOP)
        try:
            with reentry.needing_this_thread():  # as if the finalizers had interrupted RPC
                futures += [rpc.rpc_async(1, len, (bytes(1000),)) for _ in range(1500)]
                brief = rpc.rpc_async(1, abs, (1,), timeout=0.05)
            with pytest.raises(dist.DistTimeoutError):
                brief.wait()
            assert rpc.rpc_sync(0, time.time)
        finally:
            os.kill(callee, signal.SIGCONT)
        assert rpc.wait_all(futures) == [1000] * 1500

    on_workers(2, check)
