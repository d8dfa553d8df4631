"""A forked child has none of its parent's threads, so it must never wait for one of them."""

import asyncio
import os
import threading
import warnings

import pytest

from tests.forking import held_by_another_thread, in_a_child
from tests.rpc.workers import on_workers
from zmqdist import rpc
from zmqdist.rpc.core import reentry

gate = threading.Event()


def pass_the_gate():
    return gate.wait(60)


async def awaiting(future):
    return await future


def wait_in_children():
    parent = os.getpid()
    (finished := rpc.rpc_async(1, abs, (-1,))).wait()
    future, by_hand = rpc.rpc_async(0, pass_the_gate), rpc.Future()
    chained, rref = future.then(rpc.Future.value), rpc.remote(0, pass_the_gate)
    future.add_done_callback(lambda _: os.getpid() == parent or os._exit(3))

    def child(wait):
        assert finished.wait() == 1 and rpc.RRef(2).to_here() == 2
        with pytest.raises(RuntimeError, match="forked child"):
            wait()
        threading.Timer(0.001, (own := rpc.Future()).set_result, (3,)).start()
        assert own.wait() == 3

    for wait in (
        future.wait,
        chained.wait,
        by_hand.wait,
        rref.local_value,
        rpc.shutdown,
        lambda: future.done() and future.value(),
        lambda: future.then(rpc.Future.value).wait(),
        lambda: rpc.wait_all([finished, future]),
        lambda: asyncio.run(awaiting(future)),
    ):
        with held_by_another_thread(reentry.lock):
            in_a_child(child, wait)
    gate.set()
    assert future.wait() is chained.wait() is rref.to_here() is True


def test_a_childs_wait_for_anything_of_its_parents_is_refused():
    on_workers(2, wait_in_children)


def test_a_future_made_before_rpc_started_is_the_childs_own():
    future = rpc.Future()

    def child():
        threading.Timer(0.001, future.set_result, (3,)).start()
        assert future.wait() == 3

    in_a_child(child)


def fork_and_return():
    """The child returns into the thread pool too."""
    child = os.fork()
    return os.waitpid(child, 0)[1] if child else "the child's reply"


def test_a_handlers_child_neither_replies_nor_serves():
    def check():
        rpc.rpc_sync(1, warnings.simplefilter, ("ignore", DeprecationWarning))  # about threads
        assert rpc.rpc_sync(1, fork_and_return, timeout=20) == 0
        assert rpc.rpc_sync(1, abs, (-1,)) == 1

    on_workers(2, check)


def test_a_child_may_start_rpc_of_its_own():
    def child():
        rpc.shutdown(graceful=False)
        rpc.init_rpc("child", rank=0, world_size=1)
        assert rpc.rpc_async("child", os.getpid).wait() == os.getpid()
        rpc.shutdown()

    def check():
        with held_by_another_thread(reentry.lock):
            in_a_child(child)
        assert rpc.rpc_sync(1, abs, (-1,)) == 1

    on_workers(2, check)
