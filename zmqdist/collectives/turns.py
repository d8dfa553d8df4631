"""Keeps a group's collectives in order, whichever threads start them.

The exchange's `owner` is the thread whose turn it is. While it is 0, blocking calls go straight
to the C core; otherwise the core declines them, and they queue up here.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from shm import Exchange
from zmqdist.errors import DistBackendError
from zmqdist.futures import Future

T = TypeVar("T")
_IDLE_SECONDS = 2.0


class Turns:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._lock = threading.RLock()  # a finalizer may close the group while we hold it
        self._changed = threading.Condition(self._lock)
        self._queue: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._drainers = 0
        self._worker: threading.Thread | None = None

    def run(self, task: Callable[..., T], *arguments: Any) -> T:
        """On the calling thread, unless earlier work is still under way."""
        exchange = self._exchange
        if not exchange.owner:
            try:
                if exchange.take_turn():
                    return task(*arguments)
            finally:
                if not exchange.end_turn():
                    self._pass_on()
        me = threading.get_ident()
        if exchange.runner == me:
            raise DistBackendError("a collective was called from inside another on the same group")
        if exchange.owner == me:
            return task(*arguments)
        return self.submit(lambda: task(*arguments)).wait()

    def submit(self, task: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        if self._worker is threading.current_thread():
            # A future's callback. Running its work at once puts that at the same place on every
            # rank, and lets the callback wait for it.
            future._run(task)
            return future
        with self._lock:
            self._queue.append((task, future))
            self._exchange.contended = True
            if not self._exchange.owner:
                self._pass_on()
        return future

    def drain(self, seconds: float | None) -> None:
        """Wait for the work under way and, if the group has closed, for the worker to end."""
        exchange = self._exchange
        if threading.get_ident() in (exchange.owner, exchange.runner):
            return
        with self._lock:
            self._drainers += 1
            exchange.contended = True
            try:
                drained = self._changed.wait_for(lambda: not exchange.owner, seconds)
            finally:
                self._drainers -= 1
                exchange.contended = bool(self._queue or self._drainers)
            worker = self._worker
            self._changed.notify_all()
        if drained and exchange.closed and worker and worker is not threading.current_thread():
            worker.join(seconds)

    def _pass_on(self) -> None:
        with self._lock:
            try:
                if self._queue and self._worker is None:
                    self._hire()
            finally:
                worker = self._worker if self._queue else None
                self._exchange.owner = (worker.ident or 0) if worker else 0
                self._exchange.contended = bool(self._queue or self._drainers)
                self._changed.notify_all()

    def _hire(self) -> None:
        try:
            worker = threading.Thread(target=self._work, name="zmqdist-group", daemon=True)
            worker.start()
            self._worker = worker
        except BaseException as error:  # queued work must not run later, after newer calls
            while self._queue:
                problem = f"the group's thread could not start: {error!r}"
                self._queue.popleft()[1].set_exception(DistBackendError(problem))
            raise

    def _work(self) -> None:
        exchange, me = self._exchange, threading.get_ident()
        while True:
            with self._lock:
                self._changed.wait_for(
                    lambda: exchange.owner == me or exchange.closed, _IDLE_SECONDS
                )
                if exchange.owner != me:
                    if self._worker is threading.current_thread():  # not if `_hire` was cut short
                        self._worker = None
                    return
                task, future = self._queue.popleft()
            self._let_direct_call_finish()
            future._run(task)
            del task, future
            self._pass_on()

    def _let_direct_call_finish(self) -> None:
        """Only when two threads race on one group."""
        while self._exchange.runner:
            time.sleep(0.0005)
