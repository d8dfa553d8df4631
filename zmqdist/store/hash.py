"""A store for the threads of one process."""

import threading
import time
from typing import Any

from zmqdist.store.base import Store
from zmqdist.store.protocol import Request
from zmqdist.store.table import Blocked, Table


class HashStore(Store):
    """A store in this process's memory, shared by its threads and its clones."""

    def __init__(self) -> None:
        changed = self._changed = threading.Condition()
        self._table = Table(lambda key: changed.notify_all())

    def _execute(self, request: Request) -> Any:
        deadline = time.monotonic() + request.timeout
        with self._changed:
            while isinstance(result := self._table.apply(request), Blocked):
                left = deadline - time.monotonic()
                if left <= 0:
                    raise result.timed_out(request.timeout)
                self._changed.wait(min(left, threading.TIMEOUT_MAX))
            return result
