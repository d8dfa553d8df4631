"""A job: ranks that start together, and end together when one of them fails."""

from __future__ import annotations

import contextlib
import math
import operator
import os
import selectors
import signal
import socket
import time
from collections.abc import Sequence

from shm import MAX_RANKS
from zmqdist.errors import DistTimeoutError, name_ranks
from zmqdist.host import folder
from zmqdist.host.machine import usable_cores
from zmqdist.launcher.output import Tagger
from zmqdist.launcher.rank import Failure, Rank
from zmqdist.units import variable
from zmqdist.wire import endpoint as endpoints

_NOTICE_SECONDS = 1.0  # after a failure: for the others to raise, clean up and end by themselves
_TERM_SECONDS = 2.0  # after a signal to end: until SIGKILL
_TICK = 0.02


class Job:
    """`program` is what follows the descriptors on the command line of bootstrap.py."""

    def __init__(
        self,
        program: Sequence[str],
        size: int,
        *,
        fds: Sequence[int] = (),
        keep_going: bool = False,
        pin: bool = False,
    ) -> None:
        if not 1 <= operator.index(size) <= MAX_RANKS:
            raise ValueError(f"the number of ranks must be from 1 to {MAX_RANKS}, not {size}")
        self.ranks: list[Rank] = []
        self._program, self._size, self._fds = program, size, fds
        self._keep_going, self._pin = keep_going, pin
        self._term_at = self._kill_at = math.inf
        self._shown: set[int] = set()

    def run(self, seconds: float = math.inf) -> None:
        """Raises `ProcessFailedError` for the first cause. No process is left either way."""
        deadline = time.monotonic() + seconds
        with contextlib.ExitStack() as stack:
            stack.callback(folder.sweep)
            selector = stack.enter_context(selectors.DefaultSelector())
            self._start(stack, selector)
            try:
                self._watch(selector, deadline)
            except KeyboardInterrupt:
                self.end(signal.SIGINT)
                self._watch(selector, math.inf)
                raise
            late = [rank.number for rank in self.ranks if not rank.ended]
            if late:
                self.end(signal.SIGTERM)
                self._watch(selector, math.inf)

        failures = sorted(self._failures())
        for failure in failures[1:]:
            self._show(failure)
        if failures:
            first = failures[0]
            raise (first._replace(traceback="") if first.rank in self._shown else first).error()
        if late:
            raise DistTimeoutError(f"{name_ranks(late)} did not finish within {seconds:g} s", late)

    def forward(self, number: int) -> None:
        for rank in self.ranks:
            rank.send_signal(number, ending=False)

    def end(self, number: int) -> None:
        """Send a signal now, and SIGKILL to the ranks that outlast it."""
        self._term_at = math.inf
        self._kill_at = min(self._kill_at, time.monotonic() + _TERM_SECONDS)
        for rank in self.ranks:
            rank.send_signal(number, ending=True)

    def _start(self, stack: contextlib.ExitStack, selector: selectors.BaseSelector) -> None:
        endpoint, cores = endpoints.private(), usable_cores()
        shared = self._environment(endpoint, len(cores))
        store_stack = stack.enter_context(contextlib.ExitStack())  # closed after the ranks
        for number in range(self._size):
            own = {"RANK": str(number), "LOCAL_RANK": str(number)}
            rank = Rank(number, self._program, shared | own, self._fds)
            stack.callback(rank.close)
            self.ranks.append(rank)
            if self._pin:
                os.sched_setaffinity(rank.process.pid, _share(cores, number, self._size))
            for fd in rank.readers:
                selector.register(fd, selectors.EVENT_READ, rank)

        # Imported only now, so that it loads while the ranks do.
        from zmqdist.store.launched import host_for

        store_stack.enter_context(host_for(endpoint, [rank.process.pid for rank in self.ranks]))

    def _environment(self, endpoint: str, cores: int) -> dict[str, str]:
        defaults = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(_free_port()),  # for torch's own rendezvous
            "OMP_NUM_THREADS": str(max(1, cores // self._size)),
            "PYTHONUNBUFFERED": "1",
        }
        return {
            **os.environ,
            **{name: value for name, value in defaults.items() if not variable(name)},
            "WORLD_SIZE": str(self._size),
            "LOCAL_WORLD_SIZE": str(self._size),
            "ZMQDIST_STORE": endpoint,
        }

    def _watch(self, selector: selectors.BaseSelector, deadline: float) -> None:
        while running := [rank for rank in self.ranks if not rank.ended]:
            now = time.monotonic()
            if now >= deadline:
                return
            if now >= self._kill_at:
                self.end(signal.SIGKILL)
            elif now >= self._term_at:
                self.end(signal.SIGTERM)
            closing = len(selector.get_map()) < 3 * len(running)  # an exit is a moment away
            for key, _ in selector.select(_TICK / 10 if closing else _TICK):
                if not key.data.read(key.fd):
                    selector.unregister(key.fd)
            for rank in running:
                rank.poll()
            for failure in self._failures():
                if self._keep_going:
                    self._show(failure)
                elif self._kill_at == math.inf:
                    self._term_at = min(self._term_at, time.monotonic() + _NOTICE_SECONDS)

    def _failures(self) -> list[Failure]:
        return [rank.failure for rank in self.ranks if rank.failure]

    def _show(self, failure: Failure) -> None:
        if failure.traceback and not failure.echo and failure.rank not in self._shown:
            self._shown.add(failure.rank)
            Tagger(failure.rank, "stderr").feed(failure.traceback.encode(errors="replace"))


def _share(cores: list[int], rank: int, size: int) -> list[int]:
    first = rank * len(cores) // size
    return cores[first : max(first + 1, (rank + 1) * len(cores) // size)]


def _free_port() -> int:
    try:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            return int(probe.getsockname()[1])
    except OSError:  # no loopback, which zmqdist itself does not need
        return 29500
