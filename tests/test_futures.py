import asyncio
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.failures.interrupts import with_handler
from zmqdist.base.futures import Future, wait_all


def test_a_future_is_completed_once():
    future = Future()
    assert not future.done() and not future._await(0.01)
    with pytest.raises(RuntimeError, match="not done"):
        future.value()
    future.set_result(3)
    with pytest.raises(RuntimeError, match="done already"):
        future.set_exception(KeyError())
    assert future.done() and future.wait() == future.value() == 3


def test_result_and_exception_wait_as_in_the_standard_library():
    good, bad = Future(), Future()
    for wait in (good.result, good.exception):
        with pytest.raises(TimeoutError):
            wait(0)
    good.set_result(1)
    threading.Timer(0.01, bad.set_exception, [error := KeyError()]).start()
    assert (good.result(0), good.exception(), bad.exception(30)) == (1, None, error)
    with pytest.raises(KeyError):
        bad.result()


def test_only_an_exception_can_be_set_as_one():
    with pytest.raises(TypeError, match="str"):
        Future().set_exception("broken")


def test_every_waiter_wakes():
    future = Future()
    with ThreadPoolExecutor(8) as pool:
        waiters = [pool.submit(future.wait) for _ in range(8)]
        future.set_result(5)
        assert [waiter.result(30) for waiter in waiters] == [5] * 8


def test_callbacks_run_in_order_and_one_that_raises_is_logged(caplog):
    future, seen = Future(), []
    future.then(lambda _: seen.append(1)).add_done_callback(lambda _: seen.append(2))
    future.add_done_callback(lambda _: 1 / 0)
    future.add_done_callback(lambda done: seen.append(done.value()))
    future.set_result(3)
    future.add_done_callback(lambda _: seen.append(4))
    assert seen == [1, 2, 3, 4]
    assert "ZeroDivisionError" in caplog.text


def test_an_error_travels_down_a_chain():
    future = Future()
    last = future.then(lambda done: done.value() + 1).then(lambda done: done.wait() + 1)
    future.set_exception(KeyError("lost"))
    with pytest.raises(KeyError, match="lost"):
        last.wait()


def test_a_chain_may_be_longer_than_the_recursion_limit():
    first = last = Future()
    for _ in range(sys.getrecursionlimit()):
        last = last.then(lambda done: done.value() + 1)
    first.set_result(0)
    assert last.value() == sys.getrecursionlimit()


def test_ctrl_c_in_a_callback_reaches_the_main_thread_and_strands_no_other():
    def interrupted(_):
        raise KeyboardInterrupt

    future = Future()
    first, second = future.then(interrupted), future.then(lambda _: 2)
    with pytest.raises(KeyboardInterrupt):
        future.set_result(1)
    assert first.done() and second.value() == 2


def test_a_callback_cannot_end_the_thread_that_completes_the_future(caplog):
    future = Future()
    future.add_done_callback(lambda _: sys.exit())
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(future.set_result, 1).exception() is None
    assert "SystemExit" in caplog.text


def test_a_callback_that_races_with_completion_runs_once():
    futures, seen = [Future() for _ in range(5000)], []
    completer = threading.Thread(target=lambda: [f.set_result(i) for i, f in enumerate(futures)])
    completer.start()
    for future in futures:
        future.add_done_callback(lambda done: seen.append(done.value()))
    completer.join()
    assert sorted(seen) == list(range(5000))


def test_wait_all_raises_the_first_error_only_when_all_are_done():
    failed, late = Future(), Future()
    failed.set_exception(KeyError())
    timer = threading.Timer(0.05, late.set_result, [7])
    timer.start()
    with pytest.raises(KeyError):
        wait_all([failed, late])
    assert late.done() and wait_all(iter([late, late])) == [7, 7]
    timer.join()


def test_awaiting_leaves_the_loop_free_and_may_be_given_up():
    future, abandoned = Future(), Future()

    async def main():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(abandoned, 0.01)
        asyncio.get_running_loop().call_later(0.01, future.set_result, 4)
        return await future

    assert asyncio.run(main()) == 4
    abandoned.set_result(5)
    assert abandoned.value() == 5


def test_a_signal_that_reaches_another_thread_still_ends_a_wait():
    def interrupt_this_thread():
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)

    (timer := threading.Timer(0.1, interrupt_this_thread)).start()
    with pytest.raises(KeyboardInterrupt):
        Future().wait()
    timer.join()


def test_callbacks_run_once_wherever_a_finalizer_completes_another_future():
    def complete(name):
        future = Future()
        future.add_done_callback(lambda _: calls.append(name))
        future.set_result(None)

    def on_a_new_thread(at):
        with ThreadPoolExecutor(1) as pool:
            calls.clear()
            actions = partial(complete, "first"), partial(complete, "second")
            return pool.submit(with_handler, *actions, at).result()

    calls = []
    for at in range(1, on_a_new_thread(None) + 1):
        on_a_new_thread(at)
        assert sorted(calls) == ["first", "second"]
