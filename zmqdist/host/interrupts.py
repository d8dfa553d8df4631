"""Postpones Ctrl-C, or sets its handler. `Ranks` does that around every task, on both sides."""

import contextlib
import importlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

# The public functions try to turn each handler into an enum, which takes ten times as long.
_signal = importlib.import_module("_signal")


def set_handler(new: Any) -> None:
    _signal.signal(signal.SIGINT, new)


@contextlib.contextmanager
def handled_by(handler: Callable[..., None]) -> Iterator[None]:
    """Where Ctrl-C would raise `KeyboardInterrupt` inside the block, it calls `handler` instead."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    if not on_main_thread or _signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    try:
        set_handler(handler)
        yield
    finally:
        set_handler(signal.default_int_handler)


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """Ctrl-C raises only at the end of the block."""
    arrivals: list[int] = []
    try:
        with handled_by(lambda number, _: arrivals.append(number)):
            yield
    finally:
        if arrivals:
            raise KeyboardInterrupt
