"""A store for the threads of one process."""

import contextlib
import threading
import time
from queue import Empty, SimpleQueue
from typing import Any

from zmqdist.store.base import Store
from zmqdist.store.protocol import Request, nested_call
from zmqdist.store.table import Blocked, Table


class HashStore(Store):
    """A store in this process's memory, shared by its threads and its clones."""

    def __init__(self) -> None:
        self._contents = _Contents()

    def _execute(self, request: Request) -> Any:
        deadline = time.monotonic() + request.timeout
        changes: SimpleQueue[None] = SimpleQueue()
        while isinstance(result := self._contents.apply(request, changes), Blocked):
            try:
                left = deadline - time.monotonic()
                if left <= 0:
                    raise result.timed_out(request.timeout)
                with contextlib.suppress(Empty):
                    changes.get(timeout=min(left, threading.TIMEOUT_MAX))
            finally:
                self._contents.forget(result.key, changes)
        return result


class _Contents:
    """Waiters use queues, because a signal handler that raises can corrupt a `Condition`."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._in_use = False
        self._waiters: dict[str, set[SimpleQueue[None]]] = {}
        waiters = self._waiters

        def wake(key: str) -> None:
            for changes in waiters.get(key, ()):
                changes.put(None)

        self._table = Table(wake)

    def apply(self, request: Request, changes: SimpleQueue[None]) -> Any:
        """If the request is blocked, `changes` hears of changes to its key until `forget`."""
        with self._lock:
            if self._in_use:
                raise nested_call()
            try:
                self._in_use = True
                result = self._table.apply(request)
                if isinstance(result, Blocked):
                    self._waiters.setdefault(result.key, set()).add(changes)
                return result
            finally:
                self._in_use = False

    def forget(self, key: str, changes: SimpleQueue[None]) -> None:
        with self._lock:
            self._waiters[key].discard(changes)
            if not self._waiters.get(key):
                self._waiters.pop(key, None)
