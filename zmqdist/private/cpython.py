"""The private parts of CPython's standard library."""

import abc
import functools
import operator
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from shm.reentry import is_held

# threading


def free_after_fork(lock: Any) -> None:
    """Release a lock whose holder has stayed with the parent. Others keep their reference to it."""
    lock._at_fork_reinit()


def release_lock_of(future: Any) -> None:
    """If this thread holds it. Ctrl-C can leave a future of `concurrent.futures` locked."""
    while is_held(future._condition):
        future._condition.release()


def before_joining_threads(function: Callable[[], object]) -> None:
    """Call `function` at exit, earlier than `atexit` can. Raises `RuntimeError` if too late."""
    threading._register_atexit(function)  # type: ignore[attr-defined]


def thread_being_started() -> object:
    """This thread's `Thread`, which `current_thread` does not know for its first few steps."""
    frame = sys._getframe()
    while frame.f_back:
        frame = frame.f_back
    return frame.f_locals.get("self")


def start_through_c(thread: Any) -> None:
    """What `Thread.start` does, but with the function of Python's C API, which never refuses."""
    import ctypes

    starting = threading._limbo  # type: ignore[attr-defined]
    starting[thread] = thread
    if ctypes.pythonapi["PyThread_start_new_thread"](_entry(), ctypes.py_object(thread)) == -1:
        del starting[thread]
        raise RuntimeError("can't start new thread")
    thread._started.wait()


@functools.cache  # so that it outlives every thread that is inside it
def _entry() -> object:
    """It adds no Python frame, which would mislead `thread_being_started`."""
    import ctypes

    return ctypes.CFUNCTYPE(None, ctypes.py_object)(operator.methodcaller("_bootstrap"))


# Classes and modules


def virtual_subclasses(cls: type) -> list[type]:
    """Those that have been given to an abstract class's `register`."""
    registry = abc._get_dump(cls)[0] if isinstance(cls, abc.ABCMeta) else ()  # type: ignore[attr-defined]
    return [each for reference in registry if (each := reference()) is not None]


enum_data_type: Callable[[type], Any] = operator.attrgetter("_member_type_")
"""The class, such as `int`, whose `__new__` makes an enum's members."""


def is_being_imported(spec: object) -> bool:
    """The attribute appears when the module's code starts to run."""
    return getattr(spec, "_initializing", False)


# os, subprocess and logging


def encoded_variables() -> dict[bytes, bytes]:
    """A copy of the environment. Decoding it would take a good part of a short task's time."""
    return dict(getattr(os.environ, "_data", os.environ))


def interpreter_flags() -> list[str]:
    """Those of this process, such as -O and -W. The library's own list lacks some -X options."""
    import subprocess

    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return flags + [f"-X{k}" if v is True else f"-X{k}={v}" for k, v in sys._xoptions.items()]


def formatter_arguments(formatter: Any) -> tuple[str | None, str | None, str]:
    """The format, date format and style that it was made with. Only the second is public."""
    import logging

    styles = {logging.StrFormatStyle: "{", logging.StringTemplateStyle: "$"}
    return formatter._fmt, formatter.datefmt, styles.get(type(formatter._style), "%")


# multiprocessing, which has no public way to pass its objects to a process that it did not start


def registered_reducer(kind: type) -> Any:
    """The function with which multiprocessing pickles this class, if it has one."""
    return sys.modules["multiprocessing.reduction"].ForkingPickler._extra_reducers.get(kind)


def is_unnamed_lock(value: Any) -> bool:
    """A semaphore of the "fork" context loses its name at once, so nobody else can open it."""
    locks = sys.modules.get("multiprocessing.synchronize")
    return bool(locks and isinstance(value, locks.SemLock) and value._semlock.name is None)


def set_process_being_started(process: object) -> None:
    """Locks and pipes are pickled only for one. It needs `duplicate_for_child` and `DupFd`."""
    if context := sys.modules.get("multiprocessing.context"):
        context.set_spawning_popen(process)


def is_tracker_running() -> bool:
    """Asking the resource tracker for its descriptor would start it."""
    tracker = sys.modules.get("multiprocessing.resource_tracker")
    return bool(tracker and tracker._resource_tracker._fd is not None)


def use_tracker(fd: int) -> None:
    """Report to the resource tracker that reads this pipe, and start none."""
    from multiprocessing import resource_tracker

    resource_tracker._resource_tracker._fd = fd  # type: ignore[attr-defined]
