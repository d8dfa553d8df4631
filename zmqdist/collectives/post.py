"""Drives a group's sends and receives: on the thread that waits, or else on one of its own."""

from __future__ import annotations

import contextlib
import copy
import math
import threading
import time
from collections.abc import Callable

from zmqdist.collectives.matching import Matcher, Transfer
from zmqdist.collectives.watch import Watch
from zmqdist.collectives.work import Work
from zmqdist.errors import DistBackendError, RanksError
from zmqdist.transports.streams import Streams

_IDLE_SECONDS = 2.0
_HEAD_START = 0.001  # most callers wait at once, and then a second thread is only in the way


class Post:
    def __init__(self, streams: Streams, watch: Watch) -> None:
        self.rings = streams.rings
        self._watch = watch
        self._matcher = Matcher(streams, tuple(watch.names), watch.title)
        self._lock = threading.RLock()
        self._wanted = threading.Event()
        self._helper: threading.Thread | None = None
        self._drivers = 0

    def start(self, transfer: Transfer) -> Work:
        """The transfer goes on in the background; any error shows when it is waited for."""
        self._add(transfer)
        if not transfer.future.done():
            self._call_helper()
        return _TransferWork(self, transfer)

    def run(self, transfer: Transfer) -> None:
        self._add(transfer)
        try:
            self.wait_for(transfer, math.inf)
        except BaseException:
            with self._lock:
                self._matcher.withdraw(transfer)
            raise
        transfer.future.value()

    def wait_for(self, transfer: Transfer, seconds: float) -> bool:
        """The group's timeout counts only while somebody waits, so a receive may stay posted."""
        if transfer.future.done():
            return True
        watch = self._watch
        self._drivers += 1
        try:
            if self._drive(transfer.future.done, seconds, patience=watch.seconds):
                with contextlib.suppress(RanksError):
                    watch.fail(self.overdue(transfer, watch.seconds))
                self._advance()
        finally:
            self._drivers -= 1
            if self._matcher.is_busy():
                self._call_helper()
        return transfer.future.done()

    def flush(self, seconds: float) -> None:
        """Finish the sends that have been started, as far as their receivers allow."""
        if self._matcher.is_sending():
            self._drive(lambda: not self._matcher.is_sending(), seconds, self._watch.seconds)

    def close(self) -> None:
        """After the watch has left: fail what is pending, and let go of the memory."""
        self._advance()
        self._wanted.set()
        while not self.rings.release():
            time.sleep(0.001)

    def what(self, transfer: Transfer) -> str:
        return f"{transfer.operation} with tag {transfer.tag}"

    def peers(self, transfer: Transfer) -> list[int]:
        if transfer.peer is not None:
            return [transfer.peer]
        return [rank for rank in range(len(self._watch.names)) if rank != self._watch.rank]

    def overdue(self, transfer: Transfer, seconds: float) -> RanksError:
        return self._watch.timeout(self.what(transfer), seconds, self.peers(transfer))

    def _add(self, transfer: Transfer) -> None:
        with self._lock:
            self.rings.idle = False
            if transfer.operation == "send":
                self._matcher.add_send(transfer)
            else:
                self._matcher.add_receive(transfer)
        self._advance()

    def _drive(self, done: Callable[[], bool], seconds: float, patience: float) -> bool:
        """Until `done`, or for `seconds`. True if instead nothing moved for `patience` seconds."""
        rings, pause = self.rings, self._watch.pause
        start = moved_at = checked_at = time.monotonic()
        while True:
            activity = rings.activity()
            self._advance()
            now = time.monotonic()
            if not done() and now - checked_at >= pause:
                checked_at = now
                self._look_at_peers()
            if done() or now - start >= seconds:
                return False
            if now - moved_at >= patience:
                return True
            if not self._awaits_courier() and rings.doze(
                activity, min(pause, start + seconds - now)
            ):
                moved_at = time.monotonic()

    def _awaits_courier(self) -> bool:
        with self._lock:
            return self._matcher.awaits_courier()

    def _advance(self, take_all: bool = False) -> None:
        matcher = self._matcher
        with self._lock:
            self.rings.idle = False
            failure = self._failure()
            if not failure:
                try:
                    matcher.advance(take_all)
                except BaseException:  # such as Ctrl-C: a stream may now be out of step
                    self._watch.exchange.leave()
                    raise
                self.rings.idle = matcher.is_idle()
            else:
                for transfer in matcher.abandon():
                    transfer.error = copy.copy(failure)
                    matcher.finished.append(transfer)
            finished, matcher.finished = matcher.finished, []
        for transfer in finished:
            transfer.future._complete(transfer.results, transfer.error)

    def _failure(self) -> DistBackendError | None:
        try:
            self._watch.raise_if_failed()
        except DistBackendError as error:
            return error
        return None

    def _look_at_peers(self) -> None:
        watch = self._watch
        with self._lock:
            if self._failure():
                return
            gone = set(watch.gone({r for t in self._matcher.pending() for r in self.peers(t)}))
        # What they sent before leaving still counts. A blocked sender takes in everything, so two
        # ranks that both send first get through.
        self._advance(take_all=self._matcher.is_sending())
        with self._lock, contextlib.suppress(RanksError):
            for transfer in self._matcher.pending() if gone and not self._failure() else ():
                peers = self.peers(transfer)
                lost = [rank for rank in peers if rank in gone]
                crashed = [rank for rank in lost if not watch.left_in_peace(rank)]
                watch.blame(self.what(transfer), crashed or (lost if lost == peers else []))
        self._advance()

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
            self._drive(
                lambda: self._drivers > 0 or not self._matcher.is_busy(), math.inf, math.inf
            )
        self._advance()


class _TransferWork(Work):
    def __init__(self, post: Post, transfer: Transfer) -> None:
        super().__init__(transfer.future, lambda seconds: post.overdue(transfer, seconds))
        self._post, self._transfer = post, transfer

    def source_rank(self) -> int:
        if self._transfer.operation == "send" or self._transfer.peer is None:
            raise ValueError("only a receive that has completed has a source rank")
        return self._transfer.peer

    def _await(self, seconds: float | None) -> bool:
        return self._post.wait_for(self._transfer, math.inf if seconds is None else seconds)
