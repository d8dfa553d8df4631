import asyncio
import operator
import os
import signal
import threading
import time

import numpy as np
import pytest

import zmqdist as dist
from tests.polling import eventually
from tests.rpc.workers import current_agent, leftovers, on_workers
from zmqdist import rpc


def name():
    return rpc.get_worker_info().name


def test_a_worker_is_called_by_name_id_or_info_and_may_be_the_caller():
    def check():
        info = rpc.get_worker_info("worker1")
        assert info == rpc.WorkerInfo("worker1", 1)
        assert [rpc.rpc_sync(to, name) for to in ("worker1", 1, info, np.int64(1))] == [
            "worker1"
        ] * 4
        assert rpc.rpc_sync("worker0", name) == rpc.rpc_async(0, name).wait() == "worker0"
        assert rpc.rpc_sync(1, int, ("ff",), {"base": 16}) == 255
        for wrong in ("nobody", 2, -1):
            with pytest.raises(ValueError, match=r"no worker .*worker0.*worker1"):
                rpc.rpc_sync(wrong, name)
        with pytest.raises(TypeError, match="args must be a tuple"):
            rpc.rpc_sync(1, len, "abc")
        with pytest.raises(TypeError, match="callable"):
            rpc.rpc_async(1, "name")

    on_workers(2, check)


def test_a_closure_runs_and_what_cannot_be_pickled_leaves_the_link_usable():
    class Unreadable:
        def __reduce__(self):
            return operator.truediv, (1, 0)

    def check():
        offset = 40
        for call in (rpc.rpc_sync, rpc.rpc_async, rpc.remote):
            with pytest.raises(TypeError, match="pickle"):
                call(1, id, (threading.Lock(),))
        with pytest.raises(TypeError, match=r"(?s)pickle.*worker1"):
            rpc.rpc_sync(1, lambda: threading.Lock())
        with pytest.raises(ZeroDivisionError, match="worker1"):
            rpc.rpc_sync(1, id, (Unreadable(),))
        with pytest.raises(ZeroDivisionError):
            rpc.rpc_async(1, Unreadable).wait()
        assert rpc.rpc_sync(1, lambda x: x + offset, (2,)) == 42
        assert not leftovers([0, 1])

    on_workers(2, check)


class NeedsTwo(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")
        self.first = first


class OwnText(Exception):
    def __str__(self):
        return f"code {self.args[0]}/{self.args[1]}"


class HoldsLock(Exception):
    def __init__(self, text):
        super().__init__(text)
        self.lock = threading.Lock()


def raise_it(kind, *args):
    raise kind(*args)


def test_an_exception_arrives_as_its_type_with_message_worker_and_traceback():
    def caught(call, *what):
        with pytest.raises(Exception) as raised:
            call(1, raise_it, what)
        assert all(part in str(raised.value) for part in ("worker1", "Traceback", "raise_it"))
        assert str(raised.value).count("On worker") == 1
        return raised.value

    def check():
        for call in (
            rpc.rpc_sync,
            lambda *a: rpc.rpc_async(*a).wait(),
            lambda *a: rpc.remote(*a).to_here(),
        ):
            for kind in (ValueError, KeyError, ImportError, HoldsLock):
                error = caught(call, kind, "no good")
                assert type(error) is kind and "no good" in str(error)
            error = caught(call, NeedsTwo, "a", "b")
            assert type(error) is NeedsTwo and error.first == "a" and "a and b" in str(error)
            error = caught(call, OwnText, 4, 5)
            assert isinstance(error, OwnText) and error.args == (4, 5) and "code 4/5" in str(error)
            error = caught(call, OSError, 2, "gone", "some.txt")
            assert isinstance(error, FileNotFoundError)
            assert (error.errno, error.filename) == (2, "some.txt")
            assert type(caught(call, SystemExit, 3)) is RuntimeError
        with pytest.raises(KeyError, match=r"(?s)inner.*worker0.*worker1"):
            rpc.rpc_sync(1, lambda: rpc.rpc_sync(0, raise_it, (KeyError, "inner")))

    on_workers(2, check)


@pytest.mark.parametrize("size", [1_000, 100_000, 10_000_000])
def test_arrays_arrive_private_and_writable_whatever_the_sender_does_next(size):
    def add_one_in_place(nested):
        time.sleep(0.05)
        nested["deep"][0][0] += 1
        return nested

    def check():
        original = np.arange(size, dtype=np.uint8)
        frozen = np.arange(size // 4, dtype=np.float32)[::-1]
        frozen.flags.writeable = False
        array = original.copy()
        future = rpc.rpc_async(
            1, add_one_in_place, ({"deep": [[array], frozen], "text": b"x" * size},)
        )
        array[:] = 0
        answer = future.wait()
        for _ in range(3):  # would reuse the memory of the answer, were it not still on loan
            rpc.rpc_sync(1, np.negative, (original,))
        np.testing.assert_array_equal(answer["deep"][0][0], original + 1)
        np.testing.assert_array_equal(answer["deep"][1], frozen)
        assert answer["deep"][1].flags.writeable and answer["text"] == b"x" * size
        del answer, future
        assert not leftovers([0, 1])

    on_workers(2, check)


def segments_mapped():
    with open("/proc/self/maps") as maps:
        return {line.split()[5] for line in maps if ".segment" in line}


def test_large_arrays_reuse_segments_that_have_no_names_and_outlive_the_agent():
    def check():
        before, array = segments_mapped(), np.arange(2**20)
        for _ in range(20):
            np.testing.assert_array_equal(rpc.rpc_sync(1, np.negative, (array,)), -array)
        pooled = segments_mapped() - before
        assert 2 <= len(pooled) <= 4 and not any(map(os.path.exists, pooled))
        kept = [rpc.rpc_sync(1, np.add, (array, n))[5:] for n in range(50)]
        assert len(segments_mapped() - before) < 25
        rpc.shutdown()
        for n, piece in enumerate(kept):
            np.testing.assert_array_equal(piece, array[5:] + n)

    def worker():
        rpc.init_rpc(f"worker{dist.get_rank()}")
        check() if dist.get_rank() == 0 else rpc.shutdown()

    dist.launch(worker, 2)


def test_timeouts_are_per_call_and_late_replies_leave_nothing():
    def slow():
        time.sleep(0.6)
        return np.ones(2**18), rpc.RRef(1)

    def check():
        patient = rpc.rpc_async(1, time.sleep, (0.6,), timeout=0)
        for call in (
            lambda: rpc.rpc_sync(1, slow, timeout=0.05),
            lambda: rpc.rpc_async(1, slow, timeout=0.05).wait(),
            lambda: rpc.remote(1, slow).to_here(timeout=0.05),
        ):
            with pytest.raises(dist.DistTimeoutError, match=r"0\.05 s.*worker1") as raised:
                call()
            assert raised.value.ranks == [1]
        del raised
        hasty = rpc.remote(1, slow, timeout=0.05)
        eventually(hasty._reference.creation.done)
        with pytest.raises(dist.DistTimeoutError):
            hasty.to_here()
        del hasty
        assert rpc.rpc_sync(1, abs, (-3,)) == 3 and patient.wait() is None
        assert not leftovers([0, 1])

    on_workers(2, check)


def bounce(times, blocking):
    if not times:
        return name()
    other = 1 - rpc.get_worker_info().id
    arguments = other, bounce, (times - 1, blocking)
    return rpc.rpc_sync(*arguments) if blocking else rpc.rpc_async(*arguments).wait()


def test_nested_calls_do_not_starve_two_handler_threads():
    def check():
        futures = [rpc.rpc_async(1, bounce, (2, n % 2)) for n in range(30)]
        assert rpc.wait_all(futures) == ["worker1"] * 30
        assert rpc.rpc_sync(1, bounce, (41, True)) == "worker0"
        assert set(rpc.wait_all(rpc.rpc_async(1, bounce, (1, False)) for _ in range(600))) == {
            "worker0"
        }

    on_workers(2, check, threads=2)


def call_back_from_a_callback(n):
    return rpc.rpc_async(0, time.sleep, (0.01,)).then(lambda _: rpc.rpc_sync(1, abs, (-n,))).wait()


def test_a_call_from_a_handlers_callback_does_not_queue_behind_that_handler():
    def check():
        futures = [
            rpc.rpc_async(1, call_back_from_a_callback, (n,), timeout=20) for n in range(400)
        ]
        assert rpc.wait_all(futures) == list(range(400))

    on_workers(2, check)


running, most_running = set(), []


def occupy(token):
    running.add(token)
    most_running.append(len(running))
    time.sleep(0.3)
    running.discard(token)
    return max(most_running)


def test_handlers_run_side_by_side_up_to_the_limit():
    def check():
        assert max(rpc.wait_all([rpc.rpc_async(1, occupy, (n,)) for n in range(7)])) == 3

    on_workers(2, check, threads=3)


def test_20000_calls_resolve_exactly_once_though_either_side_stalls():
    def check():
        resolved, callee = [], rpc.rpc_sync(1, os.getpid)
        os.kill(callee, signal.SIGSTOP)
        threading.Timer(1, os.kill, (callee, signal.SIGCONT)).start()
        listen = current_agent().pool._listen
        current_agent().pool._listen = lambda *_: time.sleep(0.01)
        futures = [rpc.rpc_async(1, operator.neg, (n,)) for n in range(20_000)]
        assert not any(future.done() for future in futures[10:])
        chained = [future.then(lambda done: resolved.append(done.value())) for future in futures]
        current_agent().pool._listen = listen
        rpc.wait_all(chained)
        assert sorted(resolved) == list(range(-19_999, 1))

    on_workers(2, check)


unanswered = []


@rpc.functions.async_execution
def park():
    unanswered.append(rpc.Future())
    return unanswered[-1]


def answer_while_frozen(caller, count):
    eventually(lambda: len(unanswered) == count)
    os.kill(caller, signal.SIGSTOP)
    for future in unanswered:
        future.set_result(bytes(1000))
    os.kill(caller, signal.SIGCONT)


def test_no_reply_is_dropped_while_the_caller_is_frozen():
    def check():
        futures = [rpc.rpc_async(1, park, timeout=15) for _ in range(4000)]
        rpc.rpc_sync(1, answer_while_frozen, (os.getpid(), len(futures)))
        assert rpc.wait_all(futures) == [bytes(1000)] * len(futures)

    on_workers(2, check)


@rpc.functions.async_execution
def relay(x):
    return rpc.rpc_async(0, operator.neg, (x,)).then(lambda done: done.value() * 2)


gate = rpc.Future()


@rpc.functions.async_execution
def at_the_gate():
    return gate


def open_the_gate():
    gate.set_result("open")


def test_futures_chain_can_be_awaited_and_can_answer_calls():
    async def gathered():
        return await asyncio.gather(rpc.rpc_async(1, abs, (-1,)), rpc.rpc_async(1, relay, (2,)))

    def check():
        assert asyncio.run(gathered()) == [1, -4]
        waits = rpc.rpc_async(1, abs, (-5,)).then(
            lambda f: rpc.rpc_async(1, relay, (f.value(),)).wait()
        )
        assert waits.wait() == -10
        assert rpc.remote(1, relay, (4,)).to_here() == -8
        waiting = [rpc.rpc_async(1, at_the_gate) for _ in range(50)]
        rpc.rpc_sync(1, open_the_gate)
        assert rpc.wait_all(waiting) == ["open"] * 50
        with pytest.raises(TypeError, match="must return a Future"):
            rpc.rpc_sync(1, rpc.functions.async_execution(lambda: 1))

    on_workers(2, check, threads=1)


held = []


def interrupt_and_stay(caller):
    held.append(released := threading.Event())
    time.sleep(0.1)  # so that the caller is asleep by then
    os.kill(caller, signal.SIGINT)
    released.wait(30)
    held.remove(released)


def release():
    """Whether a handler was still there."""
    return [released.set() for released in held.copy()] != []


def test_ctrl_c_interrupts_a_call_and_the_next_gets_its_own_answer():
    def check():
        for call in (rpc.rpc_sync, lambda *a: rpc.rpc_async(*a).wait()):
            with pytest.raises(KeyboardInterrupt):
                call(1, interrupt_and_stay, (os.getpid(),))
            assert rpc.rpc_sync(1, release)
            assert rpc.rpc_sync(1, abs, (-7,)) == 7

    on_workers(2, check)
