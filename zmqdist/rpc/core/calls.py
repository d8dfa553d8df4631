"""The calls that this worker has made and that have not been answered."""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from zmqdist.base import clock
from zmqdist.errors import DistTimeoutError
from zmqdist.rpc.core import reentry
from zmqdist.rpc.core.future import Future
from zmqdist.rpc.core.scope import Scope
from zmqdist.rpc.core.workers import Peer

_RREF_HANDLERS = {  # in rref/rref.py
    "_fetch": "to_here()",
    "_backward": "backward() on an RRef",
    "_invoke": "a call on an RRef",
    "_look_up": "a call on an RRef",
}


class Call:
    """One request that this worker has sent.

    It stays open until its reply comes, even after a timeout. The reply may carry RRefs or a loan
    that must be released, and the RRefs in the request must stay alive until it has arrived.
    """

    def __init__(
        self, to: Peer, target: object, seconds: float, scope: Scope | None, awaited: bool
    ) -> None:
        """`target` is the function to run, or a control message."""
        self.to, self.target, self.seconds, self.scope = to, target, seconds, scope
        self.awaited = awaited
        self.deadline = clock.monotonic() + seconds
        self.overdue = False
        self.label = b""
        self.thread: int | None = threading.get_ident()
        """The thread without which the call cannot end, until the call has been handed over."""
        self.future: Future[Any] | None = None
        self.keeps: list[Any] = []
        """The references that must stay alive until the reply."""
        self.on_end: Callable[[BaseException | None], None] | None = None
        self.details: dict[str, object] | None = None
        """For the trace, if there is one."""

    def end_trace(self, error: BaseException | None) -> None:
        """Only the first time counts: a call that has timed out ends again with its reply."""
        on_end, self.on_end = self.on_end, None
        if on_end:
            on_end(error)

    @property
    def name(self) -> str:
        return getattr(self.target, "__qualname__", None) or type(self.target).__name__

    def __str__(self) -> str:
        """For errors. A function of our own is described by what the user called."""
        return _RREF_HANDLERS.get(self.name, f"the RPC {self.name}")

    def timeout(self) -> DistTimeoutError:
        return DistTimeoutError(
            f"{self} timed out after {self.seconds:g} s waiting for {self.to}", [self.to.rank]
        )


class Calls:
    """The open calls, by the label that their replies will carry."""

    def __init__(self) -> None:
        self.begun = 0
        self.awaited: set[Call] = set()
        """The users' calls that shutdown waits for: neither timed out, nor done with callbacks."""
        self._open: dict[bytes, Call] = {}
        self._serials = itertools.count(1)
        self._next_deadline = math.inf

    def __len__(self) -> int:
        """The users' calls that have had no reply."""
        return sum(call.awaited for call in self._open.copy().values())

    def add(self, call: Call) -> None:
        call.label = next(self._serials).to_bytes(8, "little")
        if call.future:
            call.future._key = call.label
        if call.scope:
            call.scope.call_begins(call.to.rank)
        with reentry.lock:
            self._open[call.label] = call
            if call.awaited:
                self.begun += 1
                self.awaited.add(call)
            if call.future and call.deadline < self._next_deadline:
                self._next_deadline = call.deadline

    def take(self, label: bytes) -> Call | None:
        """Remove an open call, or return None if another thread has. The caller must `end` it."""
        return self._open.pop(label, None)

    def depend_on_this_thread(self) -> bool:
        """Whether the caller has interrupted its own thread's call, which shutdown waits for."""
        return any(call.thread == threading.get_ident() for call in self.awaited.copy())

    def open_to(self, to: Peer | None = None) -> list[Call]:
        """The open asynchronous calls. A blocking call's own thread notices when it must end."""
        return [c for c in self._open.copy().values() if c.future and to in (None, c.to)]

    def end_if_open(self, call: Call, error: BaseException | None = None) -> None:
        if self.take(call.label):
            self.end(call, None, error)

    def cut_short(self) -> list[Callable[[], None]]:
        """Fail every open call. Their callbacks are returned, since one may wait for another."""
        callbacks: list[Callable[[], None]] = []
        for call in self.open_to():
            if future := call.future:
                error = RuntimeError(f"{call} was cut short by shutdown")
                with contextlib.suppress(RuntimeError):  # it has timed out
                    callbacks.append(partial(future._run_callbacks, future._settle(None, error)))
            self.end_if_open(call)
        return callbacks

    def end(self, call: Call, value: Any = None, error: BaseException | None = None) -> None:
        future, call.future, call.keeps = call.future, None, []
        call.end_trace(error)
        if call.scope:
            call.scope.call_ends()
        if future:
            future._try_complete(value, error)
        self.awaited.discard(call)

    def overdue(self, now: float) -> list[Call]:
        """The calls whose deadline has passed since the last look. They stay open."""
        if now < self._next_deadline:
            return []
        with reentry.lock:
            self._next_deadline = math.inf  # first, since a finalizer may add a call meanwhile
            timed = [call for call in self.open_to() if not call.overdue]
            for call in timed:
                call.overdue = call.deadline <= now
                if not call.overdue and call.deadline < self._next_deadline:
                    self._next_deadline = call.deadline
            return [call for call in timed if call.overdue]

    def time_out(self, call: Call, cause: BaseException | None = None) -> None:
        """Nobody waits for the call any more, because of its deadline or another `cause`."""
        call.end_trace(cause or call.timeout())
        if future := call.future:
            future._try_complete(None, call.timeout())
        self.awaited.discard(call)
