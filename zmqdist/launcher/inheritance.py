"""Pickling for new processes, which should get what a child of `multiprocessing` would.

That includes its queues and locks, the tracker that frees its shared memory, and the modules that
the caller has loaded from outside `sys.path`.
"""

from __future__ import annotations

import importlib.util
import io
import pickle
import sys
import threading
import types
from importlib.machinery import ModuleSpec
from typing import Any

from zmqdist.serialization.closures import NAMED_KINDS, ClosurePickler

MADE_AFRESH = {
    type(threading.Lock()): "Lock",
    type(threading.RLock()): "RLock",
    threading.local: "local",
}
"""What belongs to one process's threads, such as a script's global lock. Each rank gets its own."""


def dumps(value: object) -> tuple[bytes, list[int]]:
    """The pickle, and the descriptors that the new processes must inherit."""
    descriptors, file = _Descriptors(), io.BytesIO()
    pickler = _Pickler(file)
    context = sys.modules.get("multiprocessing.context")
    if context:
        context.set_spawning_popen(descriptors)
    try:
        pickler.dump(value)
    finally:
        if context:
            context.set_spawning_popen(None)
    tracker, tracker_fd = sys.modules.get("multiprocessing.resource_tracker"), None
    if tracker and tracker._resource_tracker._fd is not None:  # it is running
        tracker_fd = descriptors.duplicate_for_child(tracker.getfd())
    return pickle.dumps((tracker_fd, pickler.module_files, file.getvalue())), descriptors.fds


def loads(data: bytes) -> Any:
    """In a new process."""
    tracker_fd, module_files, stream = pickle.loads(data)
    if tracker_fd is not None:  # one of its own would remove the caller's memory when it ends
        from multiprocessing import resource_tracker

        resource_tracker._resource_tracker._fd = tracker_fd  # type: ignore[attr-defined]
    sys.meta_path.append(_Finder(module_files))
    return pickle.loads(stream)


class _Descriptors:
    """Stands in for the process that multiprocessing's objects expect to be starting."""

    def __init__(self) -> None:
        self.fds: list[int] = []

    def duplicate_for_child(self, fd: int) -> int:
        self.fds.append(fd)
        return fd

    class DupFd(int):
        def detach(self) -> int:
            return int(self)


class _Pickler(ClosurePickler):
    """Adds multiprocessing's own rules, without which a pipe would travel as a mere number."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.module_files: dict[str, str] = {}

    def reducer_override(self, value: Any) -> Any:
        if type(value) in MADE_AFRESH:
            return _make_afresh, (MADE_AFRESH[type(value)],)
        if isinstance(value, types.ModuleType):
            self._note_module(value.__name__)
        elif isinstance(value, NAMED_KINDS):
            self._note_module(value.__module__ or "")
        reduction = sys.modules.get("multiprocessing.reduction")
        reducer = reduction and reduction.ForkingPickler._extra_reducers.get(type(value))
        if reducer and type(value) not in self.dispatch_table and not _is_private_tensor(value):
            return reducer(value)
        return super().reducer_override(value)

    def _note_module(self, name: str) -> None:
        while name:
            if isinstance(path := getattr(sys.modules.get(name), "__file__", None), str):
                self.module_files[name] = path
            name = name.rpartition(".")[0]


class _Finder:
    """Comes last, for the modules that an ordinary import does not find."""

    def __init__(self, module_files: dict[str, str]) -> None:
        self._files = module_files

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        file = self._files.get(name)
        return importlib.util.spec_from_file_location(name, file) if file else None


def _make_afresh(kind: str) -> Any:
    return getattr(threading, kind)()


def _is_private_tensor(value: Any) -> bool:
    """torch's rules would move it to shared memory, where the ranks' writes would collide."""
    is_shared = getattr(getattr(value, "_untyped_storage", value), "is_shared", None)
    return is_shared is not None and not is_shared()
