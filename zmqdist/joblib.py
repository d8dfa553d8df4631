"""Importing this registers the process pool as joblib's backend "zmqdist".

import zmqdist.joblib

with joblib.parallel_config(backend="zmqdist"):
    GridSearchCV(model, grid, n_jobs=-1).fit(x, y)
"""

from __future__ import annotations

import contextlib
import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from joblib import register_parallel_backend
from joblib.parallel import AutoBatchingMixin, ParallelBackendBase

from zmqdist.futures import ProcessPoolExecutor
from zmqdist.futures.scheduling import Settings
from zmqdist.launcher.environment import THREAD_VARIABLES, cores_to_share


class _Options(NamedTuple):
    process: int
    workers: int
    threads: int | None
    initializer: Callable[..., object] | None
    initargs: Sequence[Any]

    def allow_reuse_for(self, other: _Options) -> bool:
        """Arguments for the initializer may have changed since."""
        return not (self.initargs or other.initargs) and self == other


class _Pool(ProcessPoolExecutor):
    def __init__(self, options: _Options) -> None:
        self.options = options
        super().__init__(options.workers, None, options.initializer, options.initargs)

    def _adjust(self, settings: Settings) -> Settings:
        threads = self.options.threads
        limits = dict.fromkeys(THREAD_VARIABLES, str(threads)) if threads else {}
        return settings._replace(environment=settings.environment | limits, maps_files=True)


_idle: deque[_Pool] = deque(maxlen=1)
"""The pool that was used last. One that is dropped shuts down."""


class _Backend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """It has a pool to itself for the length of a call."""

    _pool: _Pool | None = None
    supports_retrieve_callback = True
    supports_inner_max_num_threads = True

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs must not be 0; -1 means one worker for each core")
        n_jobs = 1 if n_jobs is None else n_jobs
        return n_jobs if n_jobs > 0 else max(1, cores_to_share() + 1 + n_jobs)

    def configure(self, n_jobs: int | None = 1, parallel: object = None, **options: Any) -> int:
        options, workers = self.backend_kwargs | options, self.effective_n_jobs(n_jobs)
        set_up = options.get("initializer"), tuple(options.get("initargs", ()))
        self._options = _Options(os.getpid(), workers, self.inner_max_num_threads, *set_up)
        self.parallel = parallel
        return workers

    def submit(
        self, func: Callable[[], Any], callback: Callable[[Future[Any]], object] | None = None
    ) -> Future[Any]:
        pool = self._pool = self._pool or self._take_pool()
        future = pool.submit(func)
        if callback:
            future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, future: Future[Any]) -> Any:
        return future.result()

    def terminate(self) -> None:
        pool, self._pool = self._pool, None
        _idle.extend(filter(None, [pool]))
        self.reset_batch_stats()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        pool, self._pool = self._pool, None
        if pool:
            pool.kill_workers()

    def _take_pool(self) -> _Pool:
        with contextlib.suppress(IndexError):
            if (pool := _idle.pop()).options.allow_reuse_for(self._options):
                return pool
        return _Pool(self._options)


register_parallel_backend("zmqdist", _Backend)
