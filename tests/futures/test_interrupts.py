"""Ctrl-C at each point of a pool's calls."""

import contextlib
import gc
import os
import signal
import time
import weakref
from concurrent.futures import FIRST_COMPLETED, Future, TimeoutError, as_completed, wait
from functools import partial

import numpy as np
import pytest

from tests.failures.interrupts import moments, with_handler
from tests.polling import eventually
from zmqdist.futures import BrokenProcessPool, ProcessPoolExecutor

MOMENTS = int(os.environ.get("CHAOS_MOMENTS", 3))
ARRAY = np.arange(50_000)


def ctrl_c():
    raise KeyboardInterrupt


def until_first_done(call, futures):
    """It returns before it waits on its own `Event`, which only CPython could make safe."""
    (done := Future()).set_result(None)
    call([done, *futures])


def first_completed(futures):
    with contextlib.closing(as_completed(futures)) as finished:
        next(finished)


WAITS = {
    "result": lambda pool, futures: futures[0].result(0.001),
    "exception": lambda pool, futures: futures[0].exception(0.001),
    "done": lambda pool, futures: futures[0].done(),
    "cancel": lambda pool, futures: futures[1].cancel(),
    "wait": lambda pool, futures: until_first_done(
        partial(wait, return_when=FIRST_COMPLETED), futures
    ),
    "as_completed": lambda pool, futures: until_first_done(first_completed, futures),
    "map": lambda pool, futures: next(pool.map(abs, [1], timeout=0.05)),
}


@pytest.mark.parametrize("name", WAITS)
def test_ctrl_c_in_a_wait_ends_the_block_and_every_future(name):
    def run(at):
        points = 0
        with pytest.raises(KeyboardInterrupt), ProcessPoolExecutor(1) as pool:
            futures = [pool.submit(time.sleep, 1000) for _ in range(2)]

            def call():
                with contextlib.suppress(TimeoutError):
                    WAITS[name](pool, futures)

            points = with_handler(call, ctrl_c, at)
            ctrl_c()
        assert all(future.done() for future in futures), at
        return points

    run(None)
    for at in moments(run(None), 20 * MOMENTS, name):
        run(at)


CALLS = {
    "small task": lambda pool: pool.submit(abs, -1).result(),
    "array": lambda pool: pool.submit(np.add, ARRAY, 1).result(),
    "map": lambda pool: list(pool.map(np.add, [ARRAY] * 2, range(2))),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_pool_goes_on_after_ctrl_c(name):
    with ProcessPoolExecutor(1) as pool:
        CALLS[name](pool)
        for at in moments(with_handler(lambda: CALLS[name](pool)), MOMENTS, name):
            with contextlib.suppress(KeyboardInterrupt):
                with_handler(lambda: CALLS[name](pool), ctrl_c, at)
            assert (pool.submit(np.add, ARRAY, at).result(30) == ARRAY + at).all(), at


def test_ctrl_c_while_the_pool_opens_leaves_it_usable():
    def run(at):
        send = partial(signal.raise_signal, signal.SIGINT)
        with ProcessPoolExecutor(1) as pool:
            try:
                points = with_handler(lambda: pool.submit(abs, 1), send, at)
            except KeyboardInterrupt:
                points = None
            assert pool.submit(abs, -2).result(30) == 2
        return points

    run(None)
    for at in moments(run(None), 3 * MOMENTS, "opening"):
        points = run(at)
        assert points is None or points < at, "Ctrl-C was lost"


def test_a_dead_worker_leaves_no_finalizer_that_could_swallow_ctrl_c():
    """The garbage collector would run `Popen.__del__` on any thread, and ignore what it raises."""
    gc.disable()
    try:
        with ProcessPoolExecutor(1) as pool:
            pid = pool.submit(os.getpid).result()
            process = weakref.ref(pool._dispatcher._workers[0].rank.process)
            assert type(pool.submit(os.kill, pid, signal.SIGKILL).exception()) is BrokenProcessPool
            eventually(lambda: process() is None)
    finally:
        gc.enable()
