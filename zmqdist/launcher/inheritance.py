"""What a new process gets of its launcher's, as a child of `multiprocessing` would.

That is its queues and locks, its shared tensors, and the tracker that frees its shared memory.
"""

from __future__ import annotations

import functools
import os
import pickle
import sys
import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

from zmqdist.host.descriptors import Descriptor
from zmqdist.private import cpython

MADE_AFRESH = {
    type(threading.Lock()): "Lock",
    type(threading.RLock()): "RLock",
    threading.local: "local",
}
"""What belongs to one process's threads, such as a script's global lock. Each rank gets its own."""

received_fds: ContextVar[Sequence[int]] = ContextVar("zmqdist.launcher.fds")
"""The new process sets this before it unpickles, and closes the descriptors afterwards."""


def by_reference(value: Any) -> Callable[[], Any] | None:
    """What is `inherited`, and what is made afresh."""
    if (kind := type(value)) in MADE_AFRESH:
        return lambda: (_make_afresh, (MADE_AFRESH[kind],))
    return inherited(value)


def inherited(value: Any) -> Callable[[], Any] | None:
    """Regions, and multiprocessing's own rules, without which a pipe would be a mere number."""
    kind = type(value)
    if kind.__module__ == "zmqdist.serialization.regions" and kind.__name__ == "Region":
        return lambda: (_map_region, (_collecting.get().add(value), value.writable))
    if "multiprocessing.reduction" not in sys.modules:
        return None
    if isinstance(value, getattr(sys.modules.get("multiprocessing.managers"), "BaseProxy", ())):
        return functools.partial(_reduce_and_keep, value)
    if kind.__module__ in ("multiprocessing.synchronize", "multiprocessing.queues"):
        _refuse_if_unnamed(value)
        return functools.partial(_reduce_and_keep, value)
    reducer = cpython.registered_reducer(kind)
    if not reducer or kind.__module__ in ("builtins", "functools") or _is_private_tensor(value):
        return None
    return functools.partial(reducer, value)


def _reduce_and_keep(value: object) -> Any:
    _collecting.get().kept.append(value)
    return value.__reduce_ex__(5)


def _refuse_if_unnamed(value: Any) -> None:
    if any(map(cpython.is_unnamed_lock, [value, *vars(value).values()])):
        raise pickle.PicklingError(
            f"multiprocessing's {type(value).__name__} reaches only forked children unless it is "
            'made by multiprocessing.get_context("spawn"), as in get_context("spawn").Queue()'
        )


def _make_afresh(kind: str) -> Any:
    return getattr(threading, kind)()


def _is_private_tensor(value: Any) -> bool:
    """torch's rules would move it to shared memory, where the ranks' writes would collide."""
    if not (sys.modules.get("torch") and hasattr(value, "is_shared")):
        return False
    from zmqdist.private.torch import is_shared

    return not is_shared(value)


class HasDescriptor(Protocol):
    def fileno(self) -> int: ...


class Descriptors:
    """Collects the descriptors of what is pickled inside a `with` block.

    A descriptor has another number in each process, so it is pickled as its index in `files`. This
    also stands in for the process that multiprocessing's objects expect to be starting.
    """

    def __init__(self) -> None:
        self.files: list[HasDescriptor] = []
        self.kept: list[object] = []
        """Locks and proxies, which can be unpickled only while the originals live."""

    def __enter__(self) -> Descriptors:
        self._token = _collecting.set(self)
        cpython.set_process_being_started(self)
        return self

    def __exit__(self, *_: object) -> None:
        _collecting.reset(self._token)
        cpython.set_process_being_started(None)

    def add(self, file: HasDescriptor) -> int:
        self.files.append(file)
        return len(self.files) - 1

    def add_tracker(self) -> int | None:
        """The index for `adopt_tracker`, if the resource tracker is running."""
        if cpython.is_tracker_running():
            return self.duplicate_for_child(sys.modules["multiprocessing.resource_tracker"].getfd())
        return None

    def duplicate_for_child(self, fd: int) -> int:
        return self.add(Descriptor(os.dup(fd)))

    class DupFd(int):
        def detach(self) -> int:
            return os.dup(received_fds.get()[self])


_collecting: ContextVar[Descriptors] = ContextVar("zmqdist.launcher.descriptors")


def _map_region(index: int, writable: bool) -> Any:
    from zmqdist.serialization.regions import map_region

    return map_region(received_fds.get()[index], writable)


def adopt_tracker(index: int | None) -> None:
    """A tracker of its own would remove the launcher's shared memory when this process ends."""
    if index is not None and not cpython.is_tracker_running():
        cpython.use_tracker(Descriptors.DupFd(index).detach())
