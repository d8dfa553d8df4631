"""Submitting and mapping, against the built-in `map`."""

import asyncio
import concurrent.futures
import functools
import gc
import itertools
import multiprocessing
import os
import random
import sys
import threading
import time
import weakref
from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.futures.scripts import output_of
from tests.polling import eventually
from zmqdist.futures import BrokenProcessPool, ProcessPoolExecutor, as_completed


def echo(value):
    return value


def wait_for(path):
    eventually(path.exists)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text(), inner),
    max_leaves=5,
) | st.sampled_from([2**63, -(2**63), {1, 2}, 1j, b"x" * 131_070, "é" * 100_000, range(3)])


@settings(max_examples=60)
@given(
    st.lists(VALUES, max_size=40),
    st.sampled_from([list, iter]),
    st.none() | st.integers(1, 9),
    st.none() | st.integers(1, 9),
)
def test_map_gives_what_the_built_in_one_does(pool, values, source, chunksize, buffersize):
    options = {"chunksize": chunksize, "buffersize": buffersize}
    assert repr(list(pool.map(echo, source(values), **options))) == repr(values)
    pairs = pool.map(lambda *both: both, source(values), itertools.count(), **options)
    assert list(pairs) == list(zip(values, itertools.count()))


def test_long_maps_keep_their_order_whatever_fills_a_batch(pool):
    assert list(pool.map(pow, range(50_000), itertools.repeat(2))) == [n**2 for n in range(50_000)]
    texts = pool.map(lambda n: str(n) * 10_000, range(500), chunksize=500)
    assert list(texts) == [str(n) * 10_000 for n in range(500)]
    assert list(pool.map(abs)) == list(pool.map(abs, [])) == []


def test_an_iterator_may_have_a_length_of_its_own(pool):
    class Unsized(itertools.islice):
        def __len__(self):
            return 0

    assert list(pool.map(abs, Unsized(range(9), 3))) == [0, 1, 2]


def test_a_module_that_would_start_pools_without_end_is_refused(box):
    text = "from zmqdist.futures import *\ndef f(): pass\nProcessPoolExecutor(1).submit(f).result()"
    box.write(text, "endless.py")
    assert "move that code into a function" in box.python("-c", "import endless").stderr


def test_futures_are_the_standard_librarys(pool):
    futures = {pool.submit(int, text, base=16): text for text in ("a", "ff", "10")}
    assert isinstance(pool, concurrent.futures.Executor)
    assert all(isinstance(future, concurrent.futures.Future) for future in futures)
    assert {futures[f]: f.result() for f in as_completed(futures)} == {"a": 10, "ff": 255, "10": 16}

    async def main():
        return await asyncio.get_running_loop().run_in_executor(pool, pow, 2, 5)

    assert asyncio.run(main()) == 32


def test_threads_and_callbacks_may_submit(pool):
    def chain(start):
        done = concurrent.futures.Future()
        first = pool.submit(abs, -start)
        first.add_done_callback(lambda f: done.set_result(pool.submit(pow, f.result(), 2)))
        return done.result(30).result(30) + sum(pool.map(abs, range(start)))

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        assert list(threads.map(chain, range(200))) == [n * n + sum(range(n)) for n in range(200)]


def test_arguments_are_taken_as_they_are_at_the_call(one, tmp_path):
    def growing():
        for n in range(3):
            values.append(n)
            yield values

    values = []
    one.submit(wait_for, tmp_path / "go")
    results, future = one.map(echo, growing()), one.submit(echo, values)
    values.clear()
    (tmp_path / "go").touch()
    assert list(results) == [[0], [0, 1], [0, 1, 2]] and future.result() == [0, 1, 2]


def test_batching_does_not_show_in_a_function_that_has_state(pool):
    def count(seen, _):
        seen.append(1)
        return len(seen)

    assert set(pool.map(functools.partial(count, []), range(2000))) == {1}
    assert len(set(pool.map(random.Random(1).randrange, [10**9] * 100))) == 1


def test_a_function_that_changes_is_sent_again(pool):
    def scaled(x, by=1):
        return x * by + offset

    for offset in range(3):
        assert pool.submit(scaled, 10).result() == 10 * scaled.__defaults__[0] + offset
        scaled.__defaults__ = (offset + 5,)


def test_slow_tasks_that_follow_quick_ones_are_shared_out(pool, tmp_path):
    def meet(n):
        """The last two finish only if they run at the same time."""
        if n >= 5000:
            (tmp_path / str(n)).touch()
            wait_for(tmp_path / str(10_001 - n))
        return n

    assert list(pool.map(meet, range(5002), chunksize=6000)) == list(range(5002))
    folder = str(tmp_path / "again")
    os.mkdir(folder)

    def meet_again(n):
        if n >= 5000:
            os.mkdir(f"{folder}/{n}")
            eventually(lambda: len(os.listdir(folder)) == 2)

    assert list(pool.map(meet_again, range(5002))) == [None] * 5002


def test_a_result_comes_while_a_later_task_of_its_batch_runs(one, tmp_path):
    results = one.map(lambda n: n or wait_for(tmp_path / "go"), [1, 2, 0], chunksize=3)
    assert [next(results), next(results)] == [1, 2]
    (tmp_path / "go").touch()
    assert list(results) == [None]


def test_queued_tasks_can_be_cancelled_and_a_dropped_map_stops(one, tmp_path):
    one.submit(time.sleep, 0.02).result()
    running = one.submit(wait_for, tmp_path / "go")
    queued = one.submit((tmp_path / "ran").touch)
    results = one.map(os.mkdir, [str(tmp_path / "mapped")], timeout=timedelta(seconds=0.01))
    eventually(running.running)
    assert queued.cancel() and not running.cancel()
    with pytest.raises(concurrent.futures.TimeoutError):
        next(results)
    (tmp_path / "go").touch()
    assert one.submit(os.listdir, tmp_path).result() == ["go"]


def test_buffersize_bounds_what_is_taken_from_an_endless_iterator(pool):
    source = itertools.count()
    results = pool.map(abs, source, buffersize=100)
    assert list(itertools.islice(results, 5000)) == list(range(5000))
    assert next(source) <= 5100


def test_an_error_in_the_items_comes_after_the_results_before_it(pool):
    results = pool.map(abs, (10 // n for n in range(5, -1, -1)), buffersize=2)
    assert list(itertools.islice(results, 5)) == [2, 2, 3, 5, 10]
    with pytest.raises(ZeroDivisionError):
        next(results)


class Coded(Exception):
    def __init__(self, code, *, place):
        super().__init__(f"{code} at {place}")
        self.code = code


@pytest.mark.parametrize(
    "error", [KeyError(3), StopIteration(1), SystemExit(2), OSError(2, "gone", "x"), "coded"]
)
def test_an_exception_keeps_its_class_and_its_traceback(pool, error):
    def fail(_):
        raise Coded(7, place="home") if error == "coded" else error  # the line to find

    raised = pool.submit(fail, 0).exception()
    expected = Coded(7, place="home") if error == "coded" else error
    assert (type(raised), raised.args, vars(raised)) == (
        (type(expected), expected.args, vars(expected))
    )
    assert "# the line to find" in str(raised.__cause__)
    with pytest.raises(RuntimeError if isinstance(error, StopIteration) else type(expected)):
        list(pool.map(fail, range(9)))


class Unloadable:
    def __reduce__(self):
        return int, ("nonsense",)


def test_what_cannot_be_pickled_fails_only_its_own_task(one):
    pid, lock = one.submit(os.getpid).result(), threading.Lock()
    for call in [(echo, [lock]), (threading.Lock,), (lambda: lock,)]:
        assert "pickle" in str(one.submit(*call).exception())
    assert "Connection" in str(one.submit(lambda: multiprocessing.Pipe()).exception())
    for call in [(echo, Unloadable()), (Unloadable,)]:
        error = one.submit(*call).exception()
        assert isinstance(error, BrokenProcessPool) and "nonsense" in str(error)
    results = one.map(echo, [1, [2], lock, 4])
    assert [next(results), next(results)] == [1, [2]]
    with pytest.raises(TypeError, match="pickle"):
        next(results)
    assert one.submit(os.getpid).result() == pid


def test_the_pool_keeps_neither_arguments_nor_results(pool):
    argument = Coded(1, place=2).with_traceback
    references = [weakref.ref(argument.__self__)]
    pool.submit(argument, None).exception()
    references += map(weakref.ref, pool.map(lambda _: {1}, range(5)))
    del argument
    eventually(lambda: gc.collect() >= 0 and not any(each() for each in references))


def test_a_task_follows_the_callers_folder_and_may_fork(one, tmp_path, monkeypatch):
    def fork(how):
        if not (child := os.fork()):
            return sys.exit() if how else "the child's"
        return os.waitpid(child, 0)[1]

    monkeypatch.chdir(tmp_path)
    assert one.submit(os.getcwd).result() == str(tmp_path)
    one.submit(__import__("warnings").simplefilter, "ignore").result()
    assert list(one.map(fork, [0, 1, 0])) == [0, 0, 0]


def test_multiprocessings_own_objects_can_be_passed(pool):
    context = multiprocessing.get_context("spawn")
    (ours, theirs), total = context.Pipe(), context.Value("i")

    def add(connection, value, n):
        connection.send(n)
        with value.get_lock():
            value.value += n

    with ours, theirs:
        list(pool.map(functools.partial(add, theirs, total), range(5)))
        assert sorted(ours.recv() for _ in range(5)) == list(range(5)) and total.value == 10
    fork_lock = multiprocessing.get_context("fork").Lock()
    assert 'get_context("spawn")' in str(pool.submit(id, fork_lock).exception())


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"max_workers": 0}, ValueError, "max_workers must be greater than 0"),
        ({"max_workers": "2"}, TypeError, "max_workers must be an integer"),
        ({"max_workers": 10**9}, RuntimeError, "open files"),
        ({"max_tasks_per_child": -1}, ValueError, "max_tasks_per_child"),
        ({"task_timeout": -1}, ValueError, "task_timeout"),
        ({"initializer": 3}, TypeError, "initializer"),
        ({"initializer": id, "initargs": [threading.Lock()]}, TypeError, "pickle"),
    ],
)
def test_bad_settings_are_refused_at_once(options, error, words):
    with pytest.raises(error, match=words):
        ProcessPoolExecutor(**options)


def test_a_script_needs_no_guard_and_its_globals_follow_the_rule(box):
    script = """
    from dataclasses import dataclass

    model, calls, scale, table = None, 0, 1, np.arange(10**5)

    @dataclass
    class Point:
        x: int

    def load(name):
        global calls
        calls += 1
        globals()["model"] = name

    def predict(point):
        print("from", model)
        return Point(point.x * scale + calls + int(table[0]))

    with ProcessPoolExecutor(2, initializer=load, initargs=["m"], max_tasks_per_child=2) as pool:
        assert list(pool.map(predict, [Point(1)] * 3)) == [Point(2)] * 3
        before = pool.submit(predict, Point(1))
        model, scale, table[0] = "the caller's", 10, 100
        assert (before.result(), pool.submit(predict, Point(1)).result()) == (Point(2), Point(111))
    """
    assert output_of(box, script).split("\n") == ["from m"] * 5


@pytest.mark.parametrize("wrap", [int, lambda n: [n]], ids=["constants", "objects"])
@pytest.mark.parametrize("end", ["close", "drop", "fail"])
def test_a_map_that_has_ended_yields_no_more_and_cancels_the_rest(one, tmp_path, wrap, end):
    def task(n):
        if n == 3 and end == "fail":
            raise KeyError(n)
        if n >= 5:
            time.sleep(0.02)
            (tmp_path / str(n)).touch()
        return wrap(n)

    results = one.map(task, range(200), chunksize=5)
    assert list(itertools.islice(results, 3)) == [wrap(0), wrap(1), wrap(2)]
    if end == "close":
        results.close()
    elif end == "drop":
        results = iter(())
    else:
        with pytest.raises(KeyError):
            next(results)
    assert list(results) == []
    one.submit(int).result()
    assert not (tmp_path / "199").exists()
