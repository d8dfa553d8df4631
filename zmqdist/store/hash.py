"""A store for the threads of one process."""

import os
import threading
import weakref
from typing import Any

from shm.reentry import is_held
from zmqdist.base import clock
from zmqdist.store.base import Store
from zmqdist.store.protocol import Request, nested_call
from zmqdist.store.table import Blocked, Table


class HashStore(Store):
    """A store in this process's memory, shared by its threads and its clones."""

    def __init__(self) -> None:
        self._contents = _Contents()

    def _execute(self, request: Request) -> Any:
        deadline = clock.monotonic() + request.timeout
        (changes := threading.Lock()).acquire()
        while isinstance(result := self._contents.apply(request, changes), Blocked):
            try:
                left = deadline - clock.monotonic()
                if left <= 0:
                    raise result.timed_out(request.timeout)
                changes.acquire(timeout=min(left, threading.TIMEOUT_MAX))
            finally:
                self._contents.forget(result.key, changes)
        return result


class _Contents:
    """Each waiter sleeps on a lock of its own. A signal handler that raises can corrupt a
    `Condition`, and one that returns after the timeout makes a `SimpleQueue` wait for ever."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._waiters: dict[str, set[threading.Lock]] = {}
        waiters = self._waiters

        def wake(key: str) -> None:
            for changes in waiters.get(key, ()):
                if changes.locked():
                    changes.release()

        self._table = Table(wake)
        _all_contents.add(self)

    def apply(self, request: Request, changes: threading.Lock) -> Any:
        """If the request is blocked, a change to its key releases `changes`, until `forget`."""
        if is_held(self._lock):
            raise nested_call()
        with self._lock:
            result = self._table.apply(request)
            if isinstance(result, Blocked):
                self._waiters.setdefault(result.key, set()).add(changes)
            return result

    def forget(self, key: str, changes: threading.Lock) -> None:
        with self._lock:
            self._waiters[key].discard(changes)
            if not self._waiters.get(key):
                self._waiters.pop(key, None)


_all_contents: weakref.WeakSet[_Contents] = weakref.WeakSet()


def _unlock_in_child() -> None:
    """The thread that held a lock has stayed with the parent."""
    for contents in _all_contents:
        contents._lock = threading.RLock()


os.register_at_fork(after_in_child=_unlock_in_child)
