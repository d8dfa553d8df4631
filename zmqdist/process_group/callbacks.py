"""Keeps the collectives that callbacks start in one order on all ranks.

A callback that is attached in time runs when its collective completes, ahead of all later ones. One
that is attached after that runs at once, behind every collective so far. Which of the two happens
is a matter of timing, and may differ between ranks. The place is the same only if nothing has been
started in between. So only then may the callback start collectives.

A callback of a message, or of another group's work, has no place in the order at all. Its
collective is a mismatch if it meets one that a rank has started while callbacks were pending.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from shm.core import Request, callback_scope
from zmqdist.base.futures import run_postponed_callbacks
from zmqdist.errors import DistBackendError


class CallbackScope:
    """One callback of a `Work`. Make it when the callback is attached, and then `run` that.

    `is_in_order` is false if callbacks that were attached before this one may run after it.
    """

    def __init__(self, work: Request, callback: Callable[[Any], object], is_in_order: bool) -> None:
        self._communicator = None if work._is_message else work._hooks
        self._callback, around = callback, _scope_of(work._hooks)
        is_latest = around._latest is work if around else work._is_latest
        self._latest: Request | None = work if is_latest and is_in_order else None
        self._thread: int | None = None
        self._outer: CallbackScope | None = None

    def run(self, future: Any) -> object:
        outer = self._outer = callback_scope.get()
        try:
            self._thread = threading.get_ident()
            callback_scope.set(self)
            return self._callback(future)
        finally:
            callback_scope.set(outer)
            self._thread = self._outer = self._latest = None

    def admit(self, request: Request) -> bool | None:
        """The engine calls this for each collective that starts while this callback runs."""
        if not (scope := _scope_of(request._hooks)):
            return None if self._thread == threading.get_ident() else False
        if scope._latest is None:
            raise DistBackendError(
                f"a callback cannot start a collective on {request._hooks.detector.title}, because "
                "it was attached after a later call or callback, and the ranks could take those in "
                "different orders; attach it right after the call that it follows"
            )
        run_postponed_callbacks()
        scope._latest = request
        return True


def _scope_of(communicator: object) -> CallbackScope | None:
    """The innermost callback of that group which this thread is running."""
    scope: CallbackScope | None = callback_scope.get()
    if scope and scope._thread != threading.get_ident():  # its context has been copied
        return None
    while scope and scope._communicator is not communicator:
        scope = scope._outer
    return scope
