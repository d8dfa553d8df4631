"""Pickling for new processes, which should get what a child of `multiprocessing` would.

That includes its queues and locks, the tracker that frees its shared memory, and the modules that
the caller has loaded from outside `sys.path`.
"""

from __future__ import annotations

import importlib.util
import io
import os
import pickle
import sys
import threading
import types
from contextvars import ContextVar
from importlib.machinery import ModuleSpec
from typing import Any, NamedTuple

from zmqdist.launcher.globals import SentGlobals
from zmqdist.serialization.closures import NAMED_KINDS, ClosurePickler
from zmqdist.transports.tuning import SHARE_ARGUMENT_FROM

MADE_AFRESH = {
    type(threading.Lock()): "Lock",
    type(threading.RLock()): "RLock",
    threading.local: "local",
}
"""What belongs to one process's threads, such as a script's global lock. Each rank gets its own."""

_received_fds: ContextVar[list[int]] = ContextVar("zmqdist.launcher.fds")


class Pickled(NamedTuple):
    stream: bytes
    buffers: list[memoryview]
    """The elements of the large arrays."""
    fds: list[int]
    """The descriptors that the ranks must be sent for it."""


def dumps(value: object, sent_globals: SentGlobals) -> Pickled:
    descriptors, file = _Descriptors(), io.BytesIO()
    pickler = _Pickler(file, sent_globals)
    context = sys.modules.get("multiprocessing.context")
    if context:
        context.set_spawning_popen(descriptors)
    try:
        pickler.dump(value)
    finally:
        if context:
            context.set_spawning_popen(None)
    tracker, tracker_index = sys.modules.get("multiprocessing.resource_tracker"), None
    if tracker and tracker._resource_tracker._fd is not None:  # it is running
        tracker_index = descriptors.duplicate_for_child(tracker.getfd())
    path = [os.path.abspath(entry) for entry in sys.path]
    stream = pickle.dumps((tracker_index, path, pickler.module_files, file.getvalue()))
    return Pickled(stream, pickler.buffers, descriptors.fds)


def loads(pickled: Pickled) -> Any:
    """In a rank, whose own copies of the descriptors are in `pickled.fds`."""
    tracker_index, path, module_files, stream = pickle.loads(pickled.stream)
    if tracker_index is not None:
        _use_tracker(pickled.fds[tracker_index])
    sys.path += [entry for entry in path if entry not in sys.path]
    _finder.files |= module_files
    if _finder not in sys.meta_path:
        sys.meta_path.append(_finder)
    _received_fds.set(pickled.fds)
    return pickle.loads(stream, buffers=pickled.buffers)


def _use_tracker(fd: int) -> None:
    """A tracker of the rank's own would remove the caller's shared memory when the rank ends."""
    from multiprocessing import resource_tracker

    tracker: Any = resource_tracker._resource_tracker
    if tracker._fd is None:
        tracker._fd = fd
    else:
        os.close(fd)


class _Descriptors:
    """Stands in for the process that multiprocessing's objects expect to be starting.

    A descriptor has another number in each rank, so it is pickled as its index in `fds`.
    """

    def __init__(self) -> None:
        self.fds: list[int] = []

    def duplicate_for_child(self, fd: int) -> int:
        self.fds.append(fd)
        return len(self.fds) - 1

    class DupFd(int):
        def detach(self) -> int:
            return _received_fds.get()[self]


class _Pickler(ClosurePickler):
    """Adds multiprocessing's own rules, without which a pipe would travel as a mere number."""

    def __init__(self, file: io.BytesIO, sent_globals: SentGlobals) -> None:
        buffers: list[memoryview] = []

        def stays_in_stream(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes >= SHARE_ARGUMENT_FROM:
                buffers.append(raw)
            return raw.nbytes < SHARE_ARGUMENT_FROM

        super().__init__(file, 5, stays_in_stream)
        self.buffers, self._sent_globals = buffers, sent_globals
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
        if reduced := _reduce_if_large(value):
            return reduced
        reduced = super().reducer_override(value)
        if type(value) is types.FunctionType and reduced is not NotImplemented:
            return self._sent_globals.rebind(value, reduced)
        return reduced

    def _note_module(self, name: str) -> None:
        while name:
            if isinstance(path := getattr(sys.modules.get(name), "__file__", None), str):
                self.module_files[name] = path
            name = name.rpartition(".")[0]


class _Finder:
    """Comes last, for the modules that an ordinary import does not find."""

    def __init__(self) -> None:
        self.files: dict[str, str] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        file = self.files.get(name)
        return importlib.util.spec_from_file_location(name, file) if file else None


_finder = _Finder()


def _reduce_if_large(value: Any) -> tuple[Any, ...] | None:
    """numpy would put a strided array's elements inside the stream, and torch any tensor's."""
    if type(value).__name__ not in ("ndarray", "Tensor", "Parameter"):
        return None
    import numpy as np

    from zmqdist.serialization import arrays

    if type(value) is np.ndarray:
        large = value.nbytes >= SHARE_ARGUMENT_FROM and not value.dtype.hasobject
        return arrays.reduce_array(value) if large else None
    if arrays.is_plain_tensor(value) and value.nbytes >= SHARE_ARGUMENT_FROM:
        return arrays.reduce_tensor(value)
    return None


def _make_afresh(kind: str) -> Any:
    return getattr(threading, kind)()


def _is_private_tensor(value: Any) -> bool:
    """torch's rules would move it to shared memory, where the ranks' writes would collide."""
    is_shared = getattr(getattr(value, "_untyped_storage", value), "is_shared", None)
    return is_shared is not None and not is_shared()
