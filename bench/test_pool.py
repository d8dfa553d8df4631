"""The process pool beside multiprocessing, concurrent.futures, loky and joblib, on 2 workers."""

import concurrent.futures
import contextlib
import multiprocessing
import subprocess
import sys
from functools import partial

import joblib
import loky
import numpy as np
import pytest

import zmqdist.joblib  # noqa: F401
from bench.memory import memory
from bench.timing import per_call
from zmqdist.base.units import MIB
from zmqdist.futures import ProcessPoolExecutor

WORKERS = 2


def square(x):
    return x * x


def echo(value):
    return value


def total(array):
    return float(array.sum())


def smooth(tile):
    out = tile.copy()
    out[1:-1] += tile[:-2]
    out[1:-1] += tile[2:]
    out[1:-1] /= 3
    return out


@pytest.fixture(scope="module")
def pools():
    """For each pool, how it makes one call and how it maps. Each has its default settings."""

    def of_executor(pool):
        return lambda f, x: pool.submit(f, x).result(), lambda f, xs: list(pool.map(f, xs))

    def with_joblib(f, xs):
        return joblib.Parallel(WORKERS)(map(joblib.delayed(f), xs))

    with contextlib.ExitStack() as stack:
        plain = stack.enter_context(multiprocessing.Pool(WORKERS))
        standard = stack.enter_context(concurrent.futures.ProcessPoolExecutor(WORKERS))
        standard.submit(int).result()  # which forks its workers before any other pool has threads
        yield {
            "zmqdist": of_executor(stack.enter_context(ProcessPoolExecutor(WORKERS))),
            "multiprocessing": (lambda f, x: plain.apply(f, (x,)), plain.map),
            "concurrent.futures": of_executor(standard),
            "loky": of_executor(stack.enter_context(loky.ProcessPoolExecutor(WORKERS))),
            "joblib": (lambda f, x: with_joblib(f, [x])[0], with_joblib),
        }


def floats(size):
    return np.random.default_rng(0).random(size // 8)


CASES = {  # whether it is a map, the function, its input, and the calls in one sample
    "One small task, there and back": (False, square, lambda: 3, 200),
    "`map` of 20,000 tiny tasks": (True, square, lambda: range(20_000), 1),
    "Echo of 1 MiB": (False, echo, lambda: floats(MIB), 20),
    "Echo of 64 MiB": (False, echo, lambda: floats(64 * MIB), 1),
    "Summing one 64 MiB array in 8 tasks": (True, total, lambda: [floats(64 * MIB)] * 8, 1),
    "Smoothing 32 tiles of 4 MiB": (
        *(True, smooth),
        *(lambda: list(floats(128 * MIB).reshape(32, 512, -1)), 1),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_work(race, pools, case):
    is_map, function, make, repeats = CASES[case]
    data = make()
    expected = list(map(function, data)) if is_map else function(data)
    calls = {name: partial(both[is_map], function, data) for name, both in pools.items()}
    measures = {}
    for name, call in calls.items():
        assert np.array_equal(call(), expected)
        is_quick = per_call(call, 1, warm_up=0) < 0.5  # or else a cold cache makes no difference
        measures[name] = partial(per_call, call, repeats, warm_up=int(is_quick))
    race("pool", case, measures, rounds=3 if "64 MiB" in case or "tiles" in case else 9)


FIRST_RESULTS = {
    "zmqdist": "from zmqdist.futures import ProcessPoolExecutor as Pool",
    "multiprocessing": "from multiprocessing import Pool",
    "concurrent.futures": "from concurrent.futures import ProcessPoolExecutor as Pool",
    "loky": "from loky import ProcessPoolExecutor as Pool",
}


def test_start(race):
    use = f"\nwith Pool({WORKERS}) as pool: assert list(pool.map(abs, [-1, -2])) == [1, 2]"
    scripts = {name: line + use for name, line in FIRST_RESULTS.items()}
    scripts["joblib"] = f"from joblib import *\nParallel({WORKERS})(map(delayed(abs), [-1, -2]))"
    measures = {
        name: partial(per_call, partial(subprocess.check_call, [sys.executable, "-c", code]), 1, 0)
        for name, code in scripts.items()
    }
    race("pool", "A whole script with two tasks", measures)


def test_grid_search(race):
    from sklearn.datasets import load_digits
    from sklearn.model_selection import GridSearchCV
    from sklearn.svm import SVC

    data, grid = load_digits(return_X_y=True), {"C": [1, 10], "gamma": [1e-4, 1e-3]}

    def search(backend):
        with joblib.parallel_config(backend=backend):
            return GridSearchCV(SVC(), grid, n_jobs=WORKERS).fit(*data).best_score_

    assert search("zmqdist") == search("loky")
    backends = {"zmqdist": "zmqdist", "joblib": "loky"}
    measures = {name: partial(per_call, partial(search, b), 1, 0) for name, b in backends.items()}
    race("pool", "scikit-learn's grid search, 20 fits", measures)


def test_memory_for_a_million_tasks(race):
    def growth():
        results = pool.map(square, (n for n in range(10**6)), buffersize=1000)
        sizes = [memory("VmRSS") for n, _ in enumerate(results) if n % 100_000 == 0]
        return max(sizes) - sizes[0]

    with ProcessPoolExecutor(WORKERS) as pool:
        row = "The caller's growth over a million tasks, with `buffersize`"
        race("pool", row, {"zmqdist": growth}, unit="B", rounds=1)
