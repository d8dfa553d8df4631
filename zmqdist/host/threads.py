"""Threads in programs that have exit handlers or gevent."""

import sys
import threading
from collections.abc import Callable

from zmqdist.private.cpython import start_through_c


def threads_are_green() -> bool:
    """Whether gevent has patched `threading`, whose threads then take turns on one real thread."""
    return _is_patched("threading")


def _is_patched(module: str) -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return bool(monkey and monkey.is_module_patched(module))


def refuse_if_patched(user: str, *parts: str) -> None:
    """The parts are arguments of gevent's `patch_all`."""
    if any(_is_patched("threading" if part == "thread" else part) for part in parts):
        arguments = ", ".join(f"{part}=False" for part in parts)
        raise RuntimeError(f"{user} cannot run with gevent's patches; call patch_all({arguments})")


class Daemon(threading.Thread):
    """A daemon thread that can also be started from an exit handler."""

    def __init__(self, name: str, target: Callable[[], object] | None = None) -> None:
        super().__init__(target=target, name=name, daemon=True)

    def start(self) -> None:
        try:
            super().start()
        except RuntimeError as error:
            # Early releases of Python 3.12 refuse from the moment that the main thread has ended.
            is_too_strict = sys.version_info[:2] == (3, 12) and not sys.is_finalizing()
            if not (is_too_strict and "interpreter shutdown" in str(error)):
                raise
            start_through_c(self)


def start_real_thread(function: Callable[[], object], name: str) -> None:
    """A daemon, for a function that waits in C and would hold up all of gevent's threads."""
    if threads_are_green():
        sys.modules["gevent.monkey"].get_original("_thread", "start_new_thread")(function, ())
    else:
        Daemon(name, function).start()
