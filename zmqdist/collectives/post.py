"""Drives a group's sends and receives: on the thread that waits, or else on one of its own."""

from __future__ import annotations

import contextlib
import copy
import math
import threading
import time
from collections.abc import Callable
from typing import Any

from zmqdist.collectives.matching import INTAKE, Matcher, Transfer
from zmqdist.collectives.watch import Watch
from zmqdist.collectives.work import Work
from zmqdist.errors import DistBackendError, RanksError
from zmqdist.futures import Future
from zmqdist.transports.streams import Streams

_IDLE_SECONDS = 2.0
_HEAD_START = 0.001  # most callers wait at once, and then a second thread is only in the way
_STRAGGLER_SECONDS = 5.0  # for what ZeroMQ still has under way when its sender leaves
_JOIN_SECONDS = 0.5  # the helper may be inside somebody's callback


class Post:
    def __init__(self, streams: Streams, watch: Watch) -> None:
        self.rings = streams.rings
        self.on_start: Callable[[Transfer], None] | None = None
        self._watch = watch
        self._matcher = Matcher(streams, tuple(watch.names), watch.title)
        self._lock = threading.RLock()
        self._wanted = threading.Event()
        self._helper: threading.Thread | None = None
        self._drivers = 0
        self._left_at: dict[int, float] = {}

    def start(self, transfer: Transfer) -> Work:
        """The transfer goes on in the background; any error shows when it is waited for."""
        self._add(transfer)
        if not transfer.future.done():
            self._call_helper()
        return _TransferWork(self, transfer)

    def run(self, transfer: Transfer) -> None:
        try:
            self._add(transfer)
            self.wait_for(transfer, None)
        except BaseException:
            with self._lock:
                self._matcher.withdraw(transfer)
            raise
        transfer.future.value()

    def wait_for(self, transfer: Transfer, seconds: float | None) -> bool:
        """None means the group's timeout, which ends the group.

        That counts only while somebody waits, so a receive may stay posted for any time.
        """
        done, watch = transfer.future.done, self._watch
        if done():
            return True
        with self._lock:
            self._drivers += 1
        try:
            self._drive(done, watch.seconds if seconds is None else seconds)
            if seconds is None and not done():
                self._give_up(transfer)
        finally:
            with self._lock:
                self._drivers -= 1
                if self._matcher.is_busy():
                    self._call_helper()
        return done()

    def flush(self, seconds: float) -> None:
        """Finish the sends that have been started, as far as their receivers allow."""
        if self._matcher.is_sending():
            self._drive(lambda: not self._matcher.is_sending(), seconds, most=math.inf)

    def close(self) -> None:
        """After the watch has left: fail what is pending, and let go of the memory."""
        self._advance()
        helper = self._helper
        self._wanted.set()
        while not self.rings.release():
            time.sleep(0.001)
        if helper and helper is not threading.current_thread():
            helper.join(_JOIN_SECONDS)

    def what(self, transfer: Transfer) -> str:
        return f"{transfer.operation} with tag {transfer.tag}"

    def peers(self, transfer: Transfer) -> list[int]:
        if transfer.peer is not None:
            return [transfer.peer]
        return [rank for rank in range(len(self._watch.names)) if rank != self._watch.rank]

    def overdue(self, transfer: Transfer, seconds: float) -> RanksError:
        return self._watch.timeout(self.what(transfer), seconds, self.peers(transfer))

    def _add(self, transfer: Transfer) -> None:
        if self.on_start:
            self.on_start(transfer)
        with self._lock:
            self.rings.idle = False
            if transfer.operation == "send":
                self._matcher.add_send(transfer)
            else:
                self._matcher.add_receive(transfer)
        self._advance()

    def _drive(self, done: Callable[[], bool], seconds: float, most: float = INTAKE) -> None:
        """Until `done`, or for `seconds`.

        Ranks that all send first get through because a stuck sender takes in what it has not asked
        for. That costs a copy, so it begins only after a pause, or once it has proved necessary.
        """
        rings, matcher, pause = self.rings, self._matcher, self._watch.pause
        start = checked_at = now = time.monotonic()
        while True:
            activity = rings.activity()
            self._advance(most if now - start >= pause or matcher.is_holding() else 0)
            now = time.monotonic()
            if not done() and now - checked_at >= pause:
                checked_at = now
                self._look_at_peers(most)
            if done() or now - start >= seconds:
                return
            with self._lock:
                in_rings = not matcher.awaiting_courier()
            if in_rings:
                rings.doze(activity, min(pause, start + seconds - now))

    def _advance(self, intake: float = 0) -> None:
        with self._lock:
            self._move(intake)
        # One at a time from the shared queue: a callback may wait for the next one.
        finished = self._matcher.finished
        while finished:
            try:
                transfer = finished.popleft()
            except IndexError:
                break
            transfer.future._complete(transfer.results, transfer.error)

    def _move(self, intake: float) -> None:
        matcher = self._matcher
        self.rings.idle = False
        if failure := self._failure():
            self._abandon(failure)
            return
        try:
            matcher.advance(intake)
        except BaseException as error:  # such as Ctrl-C: a stream may now be out of step
            self._watch.exchange.leave()
            if not isinstance(error, Exception):
                raise
            self._abandon(DistBackendError(f"{self._watch.title} lost a message: {error!r}"))
        self.rings.idle = matcher.is_idle() and not self._watch.exchange.closed

    def _abandon(self, failure: DistBackendError) -> None:
        for transfer in self._matcher.abandon():
            transfer.error = copy.copy(failure)
            self._matcher.finished.append(transfer)

    def _give_up(self, transfer: Transfer) -> None:
        with self._lock, contextlib.suppress(RanksError):
            if not self._failure() and transfer in self._matcher.pending():
                self._watch.fail(self.overdue(transfer, self._watch.seconds))
        self._advance()
        transfer.future._await(None)  # another thread may be just about to complete it

    def _failure(self) -> DistBackendError | None:
        try:
            self._watch.raise_if_failed()
        except DistBackendError as error:
            return error
        return None

    def _look_at_peers(self, intake: float) -> None:
        watch, matcher = self._watch, self._matcher
        with self._lock, contextlib.suppress(RanksError):
            if not self._failure():
                gone = watch.gone({r for t in matcher.pending() for r in self.peers(t)})
                self._move(intake)  # what they sent before leaving still counts
                if gone and not self._failure():
                    self._blame(set(gone))
        self._advance()

    def _blame(self, gone: set[int]) -> None:
        watch, now = self._watch, time.monotonic()
        for rank in gone.intersection(self._matcher.awaiting_courier()):
            recent = now - self._left_at.setdefault(rank, now) < _STRAGGLER_SECONDS
            if recent and watch.left_in_peace(rank):
                gone.remove(rank)
        for transfer in self._matcher.pending():
            peers = self.peers(transfer)
            lost = [rank for rank in peers if rank in gone]
            crashed = [rank for rank in lost if not watch.left_in_peace(rank)]
            watch.blame(self.what(transfer), crashed or (lost if lost == peers else []))

    def _call_helper(self) -> None:
        with self._lock:
            self._wanted.set()
            if self._helper is None:
                self._helper = threading.Thread(target=self._help, name="zmqdist-post", daemon=True)
                self._helper.start()

    def _help(self) -> None:
        while True:
            self._wanted.wait(_IDLE_SECONDS)
            with self._lock:
                if not self._wanted.is_set() or self._failure():
                    self._helper = None
                    break
                self._wanted.clear()
            time.sleep(_HEAD_START)
            self._drive(lambda: self._drivers > 0 or not self._matcher.is_busy(), math.inf)
        self._advance()


class _TransferWork(Work):
    def __init__(self, post: Post, transfer: Transfer) -> None:
        super().__init__(transfer.future, lambda seconds: post.overdue(transfer, seconds))
        self._post, self._transfer = post, transfer

    def get_future(self) -> Future[list[Any]]:
        future = _TransferFuture(self._post, self._transfer)
        self._future.add_done_callback(lambda done: future._complete(done._value, done._error))
        return future

    def source_rank(self) -> int:
        return self._transfer.source()

    def _await(self, seconds: float | None) -> bool:
        return self._post.wait_for(self._transfer, seconds)


class _TransferFuture(Future[Any]):
    """Waiting for it, or for one chained to it, drives the transfer under the group's timeout."""

    def __init__(self, post: Post, transfer: Transfer) -> None:
        super().__init__()
        self._post, self._transfer = post, transfer

    def _blank(self) -> Future[Any]:
        return _TransferFuture(self._post, self._transfer)

    def _await(self, seconds: float | None) -> bool:
        return self._post.wait_for(self._transfer, seconds) and super()._await(seconds)
