"""The pool inside other processes, and under other libraries."""

import os

import numpy as np
import pytest

import zmqdist as dist
from tests.failures.sandbox import all_gone
from tests.jobs import needs
from tests.notebook import notebook
from tests.polling import eventually
from zmqdist.futures import ProcessPoolExecutor
from zmqdist.launcher import environment


def nested(depth):
    if not depth:
        return [os.getpid()]
    with ProcessPoolExecutor(1) as inner:
        return [os.getpid(), *inner.submit(lambda: nested(depth - 1)).result()]


def test_a_pool_works_inside_a_rank_and_inside_a_worker():
    (pids,) = dist.launch(nested, 1, [2])
    assert len(set(pids)) == 3 and all_gone(pids)


def test_each_level_divides_its_share_of_the_cores(monkeypatch):
    def threads(processes):
        variables = environment.environment_for(processes)
        for name in (*environment.THREAD_VARIABLES, "ZMQDIST_THREADS"):
            monkeypatch.setenv(name, variables[name])
        return [variables[name] for name in environment.THREAD_VARIABLES]

    monkeypatch.setattr(environment, "core_count", lambda: 64)
    monkeypatch.setattr(environment.topology, "current", lambda: [[[n] for n in range(64)]])
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    assert [threads(4), threads(8)] == [["5", "16"], ["5", "2"]]
    with ProcessPoolExecutor(2) as pool:
        assert pool.submit(os.getenv, "NUMBA_NUM_THREADS").result() == "1"


@needs("tqdm")
@pytest.mark.parametrize(("items", "shown"), [(range(30), "30/30"), (iter(range(30)), "30it")])
def test_progress_counts_every_task(pool, capsys, items, shown):
    assert sum(pool.map(abs, items, progress=True)) == 435
    assert shown in capsys.readouterr().err


def test_a_notebook_shows_each_cells_output_and_survives_an_interrupt(box, monkeypatch):
    with notebook(box, monkeypatch) as (kernel, cell):
        cell("import os, time, zmqdist.futures as f; pool = f.ProcessPoolExecutor(1)")
        cell("def say(word, seconds=0):\n print(word); time.sleep(seconds)")
        assert cell("pool.submit(say, 'one').result()") == (None, "one")
        assert cell("list(pool.map(say, ['two'], [999]))", "two")[0] == "KeyboardInterrupt"
        assert cell("pool.submit(say, 'three').result()") == (None, "three")
        pids = cell("print(pool.submit(os.getpid).result())")[1].split()
        kernel.restart_kernel(now=True)
        eventually(lambda: pids and all_gone(pids))


@needs("dask", "scipy", "emcee")
def test_dask_scipy_and_emcee_get_their_serial_results(pool):
    import dask.array
    import emcee
    from scipy.optimize import differential_evolution

    x = np.arange(10**5).reshape(100, -1)
    assert (dask.array.from_array(x, chunks=(20, -1)) ** 2).sum().compute(scheduler=pool) == (
        (x**2).sum()
    )

    def optimum(workers):
        options = {"seed": 1, "maxiter": 5, "updating": "deferred", "workers": workers}
        return differential_evolution(lambda v: (v**2).sum(), [(-1, 2)] * 2, **options).x.tolist()

    def chain(pool):
        sampler = emcee.EnsembleSampler(8, 2, lambda v: -(v**2).sum(), pool=pool)
        sampler.random_state = np.random.RandomState(1).get_state()
        sampler.run_mcmc(np.random.default_rng(1).random((8, 2)), 10)
        return sampler.get_chain().tolist()

    assert optimum(pool.map) == optimum(map) and chain(pool) == chain(None)


@needs("sklearn")
def test_joblib_runs_scikit_learn_on_the_pool_and_recovers_from_errors():
    import joblib
    from sklearn.datasets import load_iris
    from sklearn.model_selection import cross_val_score
    from sklearn.naive_bayes import GaussianNB

    import zmqdist.joblib

    def run(function, *values, **options):
        return list(joblib.Parallel(2, **options)(map(joblib.delayed(function), values)))

    arguments = GaussianNB(), *load_iris(return_X_y=True)
    with joblib.parallel_config(backend="zmqdist", inner_max_num_threads=3):
        with pytest.raises(ZeroDivisionError):
            run(lambda n: 1 / n, 1, 0, 2)
        assert run(abs, *range(-500, 0), return_as="generator") == list(range(500, 0, -1))
        assert run(os.getenv, "OMP_NUM_THREADS", "ZMQDIST_THREADS")[0] == "3"
        set_up = {"initializer": os.umask, "initargs": [0o123]}
        assert run(os.umask, 0, **set_up) == [0o123]
        scores = cross_val_score(*arguments, n_jobs=2)
    zmqdist.joblib._idle.pop().shutdown()
    assert scores.tolist() == cross_val_score(*arguments).tolist()
