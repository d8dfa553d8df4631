"""Threads and locks in programs that have signal handlers, finalizers or gevent."""

import sys
import threading
from collections.abc import Callable
from typing import Any


def is_held(reentrant_lock: Any) -> bool:
    """Whether this thread holds it, as it may while a signal handler or a finalizer runs."""
    return bool(reentrant_lock._is_owned())


def threads_are_green() -> bool:
    """Whether gevent has patched `threading`, whose threads then take turns on one real thread."""
    monkey = sys.modules.get("gevent.monkey")
    return bool(monkey and monkey.is_module_patched("threading"))


def start_real_thread(function: Callable[[], object], name: str) -> None:
    """A daemon, for a function that waits in C and would hold up all of gevent's threads."""
    if threads_are_green():
        sys.modules["gevent.monkey"].get_original("_thread", "start_new_thread")(function, ())
    else:
        threading.Thread(target=function, name=name, daemon=True).start()
