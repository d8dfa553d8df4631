"""RPC that is called in the middle of RPC, by a finalizer or a signal handler.

The garbage collector may run a finalizer on any thread, at almost any point. If that thread holds a
lock of RPC's, or is the one that listens, no reply can come until the finalizer returns. Such a
caller may start calls, which the listener sends later, but it may not wait for any.
"""

import os
import threading
from collections.abc import Callable, Hashable
from typing import Any

from shm.reentry import Section, is_held
from zmqdist.private.cpython import free_after_fork
from zmqdist.rpc.core.current import Current

lock: Any = threading.RLock()
"""Guards all of RPC's tables and futures. With several locks, a finalizer could take them in any
order. Whatever it guards must stay right if its holder starts a call at any point."""


class _ThisThread(threading.local):
    is_between_tasks = False
    """It belongs to the thread pool, and is listening or may have to."""
    completes: Hashable = None
    """In the thread pool, the key of the futures that the running task is to complete."""


this_thread = _ThisThread()
_needed = Section()
needing_this_thread = _needed.entered
"""For a `with` block during which other threads may have to wait for this one."""
current_check: Current[Callable[[], bool]] = Current()
"""Says whether the agent needs this thread for a reason that this module does not know of."""


def is_reentered() -> bool:
    """Whether the caller has interrupted something that RPC cannot do without."""
    check = current_check.value
    return (
        this_thread.is_between_tasks
        or _needed.is_entered()
        or is_held(lock)
        or (check is not None and check())
    )


def refusal() -> RuntimeError:
    return RuntimeError(
        "cannot wait for an RPC here, because this finalizer, signal handler or callback has "
        "interrupted the work that the wait depends on; use rpc_async, and do not wait for it"
    )


def _free_lock_in_child() -> None:
    if not is_held(lock):
        free_after_fork(lock)


os.register_at_fork(after_in_child=_free_lock_in_child)
