"""Tells a signal handler or a finalizer that it has interrupted guarded code on its own thread.

The guard is always an `RLock` in a `with` block. Unlike a flag, Ctrl-C cannot leave that set.
"""

import threading
from typing import Any


def is_held(lock: Any) -> bool:
    """Whether this thread holds the `RLock`. CPython has only this private method for asking."""
    return lock._is_owned()  # type: ignore[no-any-return]


class Section(threading.local):
    """Guards code that several threads may run at once, with a lock for each of them."""

    _lock: Any = None  # made on first use, since a finalizer could interrupt an `__init__`

    def entered(self) -> Any:
        """For the `with` block."""
        if self._lock is None:
            self._lock = threading.RLock()
        return self._lock

    def is_entered(self) -> bool:
        return self._lock is not None and is_held(self._lock)
