"""One rank's connection to the others of its group: an engine, and the hooks that it calls.

shm/boundary.py says when each hook is called. The subclasses add those that move payloads.
"""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from shm.boundary import Hooks
from shm.core import Engine, Request
from shm.requests import Collective, details, message
from zmqdist.errors import DistBackendError, name_ranks
from zmqdist.host.lifetime import Closer, Stage, ending_by_exception
from zmqdist.host.threads import start_real_thread, threads_are_green
from zmqdist.process_group.failure_detector import FailureDetector
from zmqdist.process_group.mismatch import message_mismatch
from zmqdist.process_group.work import Work
from zmqdist.transports.tuning import TRANSPORTS, Sizes

if TYPE_CHECKING:
    from zmqdist.diagnostics.trace import Trace

_log = logging.getLogger(__name__)
_DRAIN_SECONDS = 0.5  # for collectives in flight, when a script ends without waiting for them
_JOIN_SECONDS = 0.5  # the background thread may be inside somebody's callback
_EXIT_JOIN_SECONDS = 30.0


class Communicator(Hooks[Request]):
    engine: Engine[Work]
    all_gather_bytes: Callable[[str, bytes, bool, Callable[[list[bytes]], Any]], Any]
    """Behaves as `Engine.all_gather_bytes`, also in a group that spans hosts."""

    exchange_plain: Callable[[Any, object], Any]
    """Behaves as `Engine.exchange_plain`, but declines if objects must take another transport."""

    def __init__(self, detector: FailureDetector, sizes: Sizes, trace: Trace | None) -> None:
        self.detector, self.sizes = detector, sizes
        self.first_round_limit = 0 if sizes.zmq_below else sizes.mailbox
        """The longest pickle that travels in a call's first round. With a threshold none does."""
        self.exchange_plain = lambda *_: None
        self._trace = trace
        self._thread: threading.Thread | None = None
        self._pid = os.getpid()

    def carried(self) -> tuple[tuple[int, int], ...]:
        """Calls and bytes for each of `TRANSPORTS`."""
        return self.engine.carried()

    def set_timeout(self, seconds: float) -> None:
        """Change the limit on every wait that has no timeout of its own."""
        self.detector.seconds = seconds

    def raise_if_forked(self) -> None:
        if os.getpid() != self._pid:
            raise self.failure()

    def drain(self) -> None:
        """Wait for every collective, and for the sends as long as the group's timeout allows."""
        while not self.engine.drain(self.detector.seconds) and (head := self.engine.head()):
            if details(head[0]).is_done and not self.engine.queued():
                break  # only a callback is left, and nothing would time that out
        self._flush_sends()

    def close(self) -> None:
        """Leave the group. If receivers have yet to take some sends, that waits until exit."""
        has_sends = False
        try:
            if not ending_by_exception():
                self.engine.drain(_DRAIN_SECONDS)
                if not self.detector.is_leaving:
                    self.detector.begin_leaving()
                    has_sends = not self.engine.flush(0)
        finally:
            if has_sends:  # the other groups close first, since a receiver may be waiting in one
                Closer(self, Stage.SERVERS, self._flush_and_leave, self.disown)
            else:
                self._leave()

    def is_background_thread(self) -> bool:
        return self._thread is threading.current_thread()

    def disown(self) -> None:
        self.detector.disown()

    def _flush_sends(self) -> None:
        detector = self.detector
        detector.begin_leaving()
        if not self.engine.flush(detector.seconds):
            sends = [m for m in map(message, self.engine.messages()) if m.operation == "send"]
            ranks = [detector.global_ranks[send.peer] for send in sends if send.peer is not None]
            _log.error(
                "rank %d leaves %s after waiting %g s, and its last messages%s are lost",
                *(detector.global_ranks[detector.rank], detector.title, detector.seconds),
                f" to {name_ranks(ranks)}" if ranks else "",
            )

    def _flush_and_leave(self) -> None:
        try:
            if not ending_by_exception():
                self._flush_sends()
        finally:
            self._leave()

    def _leave(self) -> None:
        healthy = not self.engine.ended
        self.detector.leave()
        self.engine.close()
        self._join_thread()
        self._close_transports(flush=healthy)

    def _join_thread(self) -> None:
        """Wait briefly for the background thread, and for longer at exit if it is in a callback.

        Python would otherwise kill the thread at exit, which aborts the process if the callback
        belongs to a torch future.
        """
        if (thread := self._thread) and not (self.is_background_thread() or threads_are_green()):
            thread.join(_JOIN_SECONDS)
            if thread.is_alive() and not ending_by_exception():
                Closer(thread, Stage.SERVERS, lambda: thread.join(_EXIT_JOIN_SECONDS))

    def _serve(self) -> None:
        self._thread = threading.current_thread()
        self.engine.serve()

    def _close_transports(self, flush: bool) -> None:
        raise NotImplementedError

    # The engine's hooks

    def check(self, awaited: Request | None, waited: float) -> float:
        return self.detector.check(awaited, waited)

    def failure(self) -> DistBackendError:
        return self.detector.error()

    def explain_message(self, request: Request) -> DistBackendError:
        receive, detector = message(request), self.detector
        assert receive.peer is not None
        if receive.operation == "send":
            return DistBackendError(
                f"{detector.name(receive)}: there is no shared memory left for a first message to "
                f"rank {detector.global_ranks[receive.peer]}; in Docker, raise --shm-size"
            )
        sender, own = (detector.global_ranks[rank] for rank in (receive.peer, detector.rank))
        return message_mismatch(detector.title, receive, sender, own)

    def refuse_to_wait(self, request: Request, seconds: float) -> NoReturn:
        raise self.detector.timeout(details(request), seconds)

    def start_thread(self) -> None:
        start_real_thread(self._serve, "zmqdist-progress")

    def trace(self, request: Request, error: BaseException | None) -> None:
        assert self._trace
        done, ranks = details(request), self.detector.global_ranks
        facts: dict[str, object] = {"group": self.detector.title}
        if isinstance(done, Collective):
            if done.transport is not None:
                facts |= {"transport": TRANSPORTS[done.transport], "bytes": done.size}
            waits = {r: seconds for r, seconds in zip(ranks, done.waits, strict=True) if seconds}
        else:
            transport = self.sizes.transport_for(done.size, self.sizes.eager_limit)
            transport = (transport, "direct", "cma")[done.direct_method]
            facts |= {"transport": transport, "bytes": done.size}
            facts |= {"tag": done.tag} if done.tag >= 0 else {}
            peers = [] if done.peer is None else [ranks[done.peer]]
            waits = dict.fromkeys(peers, (done.finished_ns - done.started_ns) / 1e9)
        self._trace.record(
            *(ranks[self.detector.rank], done.operation, done.started_ns, facts, waits, error),
            end_ns=done.finished_ns,
            overlaps=not isinstance(done, Collective),
        )
