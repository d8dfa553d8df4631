"""Runs a signal handler at a chosen moment of a call, the same on every run.

Python runs handlers when a function starts and when a C function returns. A profile function is
called at those same points, and what it raises is raised there.
"""

import contextlib
import random
import sys


class Interrupt(BaseException):
    pass


def interrupt():
    raise Interrupt


def with_handler(call, handler=None, at=None):
    """Make the call, and run the handler at its `at`-th point. Returns how many points it had."""
    points = 0

    def count(frame, event, argument):
        nonlocal points
        if event == "c_return" and argument.__name__ == "__enter__":
            return  # Python 3.14 reports this point, but runs no handler before the `with` block
        if event in ("call", "c_return") and not _is_in_finalizer(frame):
            points += 1
            if points == at:
                handler()

    with contextlib.suppress(Interrupt):
        try:
            sys.setprofile(count)
            call()
        finally:
            sys.setprofile(None)
    return points


def moments(points, most, seed):
    return sorted(random.Random(seed).sample(range(1, points + 1), min(points, most)))


def _is_in_finalizer(frame):
    """Python only prints what is raised there."""
    while frame and frame.f_code.co_name not in ("__del__", "_drop", "remove", "_remove"):
        frame = frame.f_back
    return frame is not None
