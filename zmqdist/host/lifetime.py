"""Closes what a program leaves open: once, in the right order, and never in a forked child."""

import atexit
import contextlib
import enum
import os
import sys
import weakref
from collections.abc import Callable


class Stage(enum.IntEnum):
    """The order at exit: peers must learn that this rank is gone before a server lingers."""

    GROUPS = 0
    CLIENTS = 1
    SERVERS = 2


class Closer:
    """Calls `close` when it is called, when `owner` is collected, or at exit.

    A forked child never calls `close`; it calls `disown` as soon as it starts.
    """

    def __init__(
        self,
        owner: object,
        stage: Stage,
        close: Callable[[], object],
        disown: Callable[[], object] = lambda: None,
    ) -> None:
        self.stage = stage
        self.disown = disown
        self._close = close
        self._owner: object = weakref.ref(owner, lambda _: self())
        _open[self] = os.getpid()
        _hook_multiprocessing()

    def __call__(self) -> None:
        self._owner = None  # which may outlive this module's globals, at the very end
        if _open.pop(self, None) == os.getpid():
            self._close()


_open: dict[Closer, int] = {}
_hooked: set[int] = set()
_exiting: set[int] = set()


def _disown_all() -> None:
    for closer in _open.copy():
        closer.disown()


os.register_at_fork(after_in_child=_disown_all)


def ending_by_exception() -> bool:
    """Whether the process is exiting because of an uncaught exception.

    `sys.last_value` alone does not say: notebooks and test runners set it, and then go on.
    """
    return os.getpid() in _exiting and getattr(sys, "last_value", None) is not None


def close_all() -> None:
    _exiting.add(os.getpid())
    while _open:  # closing one may add another
        with contextlib.ExitStack() as stack:  # one that fails does not keep the rest open
            for closer in sorted(_open.copy(), key=lambda closer: closer.stage)[::-1]:
                stack.callback(closer)


class _ExitHandler:
    """Closes after all the program's exit handlers, since those may still use what is open.

    `atexit` runs the latest handler first, but drops its handlers only when all have run.
    """

    _called = False

    def __call__(self) -> None:
        self._called = True
        _exiting.add(os.getpid())
        if ending_by_exception() or _will_join_children():  # peers must not be kept waiting
            close_all()

    def __del__(self) -> None:
        if self._called:
            close_all()


atexit.register(_ExitHandler())


def _will_join_children() -> bool:
    """multiprocessing's exit handler waits for them, and they may be waiting for this rank."""
    multiprocessing = sys.modules.get("multiprocessing")
    children = multiprocessing.active_children() if multiprocessing else []
    return any(not child.daemon for child in children)


def _hook_multiprocessing() -> None:
    """Also close at the end of a child of multiprocessing, which skips `atexit`."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process() and os.getpid() not in _hooked:
        from multiprocessing.util import Finalize

        _hooked.add(os.getpid())
        Finalize(None, close_all, exitpriority=-100)
