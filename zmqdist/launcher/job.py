"""A job: ranks that start together, and end together when one of them fails."""

from __future__ import annotations

import contextlib
import math
import operator
import selectors
import signal
import socket
from collections.abc import Callable, Mapping, Sequence

from shm import MAX_RANKS
from zmqdist.base import clock
from zmqdist.base.units import variable
from zmqdist.errors import DistTimeoutError, ProcessFailedError, name_ranks
from zmqdist.host import folder, topology
from zmqdist.host.descriptors import make_room_for
from zmqdist.host.program import refuse_if_imported_by_multiprocessing
from zmqdist.host.variables import trace_variable
from zmqdist.launcher import terminal
from zmqdist.launcher.environment import environment_for, on_cpus
from zmqdist.launcher.lifelines import Lifelines
from zmqdist.launcher.output import Console, Routes, Tagger
from zmqdist.launcher.rank import Failure, Rank
from zmqdist.wire import endpoint as endpoints

SHUTDOWN_SECONDS = 30.0
"""The time from a signal from outside to SIGKILL. A rank may need it to save a checkpoint."""

NOTICE_SECONDS = 1.0  # after a failure, the time that the other ranks get to end by themselves
_TERM_SECONDS = 2.0  # the time from the launcher's own SIGTERM to SIGKILL
_KEYBOARD_SIGNALS = (signal.SIGINT, signal.SIGQUIT)
_DESCRIPTORS_FOR_A_RANK = 3  # its two outputs and its channel
_TICK = 0.02
_MOST_DRAINING_READS = 32  # enough for a terminal's buffer, though a rank may never stop writing


class Job:
    """The ranks run inside a `with` block, and no process outlasts it.

    `program` is the end of bootstrap.py's command line. A failure ends the job, unless `tolerates`
    it. An exception ends a rank with `error_code`. `variables` go into the ranks' environment.
    Their output has `tags`, and goes to the launcher's own unless `routes` say otherwise.
    """

    def __init__(
        self,
        program: Sequence[str],
        size: int,
        *,
        variables: Mapping[str, str] | None = None,
        tolerates: Callable[[Failure], bool] = lambda _: False,
        pin: str | None = None,
        error_code: int = 1,
        tags: bool = True,
        routes: Routes | None = None,
    ) -> None:
        if not 1 <= operator.index(size) <= MAX_RANKS:
            raise ValueError(f"the number of ranks must be from 1 to {MAX_RANKS}, not {size}")
        refuse_if_imported_by_multiprocessing()
        make_room_for(_DESCRIPTORS_FOR_A_RANK * size, f"{size} ranks")
        self.ranks: list[Rank] = []
        self._program, self._size = [str(error_code), *program], size
        self._variables, self._routes = variables or {}, routes or {}
        self._console = Console(tags)
        self._notices: list[str] = []
        self._tolerates = tolerates
        self._cpus = topology.place(topology.current(), size, topology.pin_mode(pin))
        self._term_at = self._kill_at = self._explain_at = math.inf
        self._failed = False
        self._shown: set[int] = set()

    def __enter__(self) -> Job:
        with contextlib.ExitStack() as stack:
            stack.callback(folder.sweep)
            stack.enter_context(terminal.restoring_settings())
            self._selector = stack.enter_context(selectors.DefaultSelector())
            self._start(stack)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Kill the ranks that are still running, and release everything."""
        self._stack.close()

    def disown(self) -> None:
        """In a forked child, which must not keep the ranks alive if the launcher is killed."""
        self._lifelines.close()
        for rank in self.ranks:
            rank.close_pipes()

    def wait(self, seconds: float = math.inf) -> list[Rank]:
        """Pass on output and act on failures. Returns the ranks that still run after `seconds`."""
        try:
            self.watch(clock.monotonic() + seconds)
        except KeyboardInterrupt:
            self.shut_down(signal.SIGINT)
            self.watch(math.inf)
            raise
        return [rank for rank in self.ranks if not rank.ended]

    def finish(self, seconds: float = math.inf) -> None:
        """Wait for every rank. Raises `ProcessFailedError` for the first cause of a failure."""
        late = [rank.number for rank in self.wait(seconds)]
        if late:
            self.end(signal.SIGTERM)
            self.wait()
        if failures := self.failures():
            for failure in failures[1:]:
                if not failure.secondary:
                    self._show(failure)
            raise self._error_for(failures[0])
        if late:
            raise DistTimeoutError(f"{name_ranks(late)} did not finish within {seconds:g} s", late)

    def failures(self) -> list[Failure]:
        """The failures so far, starting with the likeliest first cause."""
        return sorted(rank.failure for rank in self.ranks if rank.failure)

    def forward(self, number: int) -> None:
        """Send a signal to the ranks. Only SIGSTOP and SIGCONT go to their children too."""
        for rank in self.ranks:
            if number == signal.SIGWINCH:
                rank.resize_terminals()
            rank.send_signal(number, False, number in (signal.SIGSTOP, signal.SIGCONT))

    def report_places(self) -> None:
        """Say where each rank is. A signal handler may call this, so `watch` does the printing."""
        from zmqdist.launcher.stacks import where_are

        if report := where_are(self.ranks):
            self._notices.append(report)

    def shut_down(self, number: int, seconds: float = SHUTDOWN_SECONDS) -> None:
        """Pass on a signal from outside, and kill the ranks that outlast it by `seconds`."""
        if number == signal.SIGINT:
            self.report_places()
        self._explain_at = clock.monotonic() + _TERM_SECONDS
        self.end(number, seconds)

    def end(self, number: int, seconds: float = _TERM_SECONDS) -> None:
        """Send a signal now, and SIGKILL to the ranks that outlast it."""
        self._term_at = math.inf
        self._kill_at = min(self._kill_at, clock.monotonic() + seconds)
        from_keyboard = number in _KEYBOARD_SIGNALS and terminal.is_in_foreground()
        for rank in self.ranks:  # a terminal would signal a program's children too
            rank.send_signal(number, ending=True, with_children=from_keyboard)

    def _start(self, stack: contextlib.ExitStack) -> None:
        endpoint = endpoints.private()
        shared = self._environment(endpoint)
        store_stack = stack.enter_context(contextlib.ExitStack())  # closed after the ranks
        self._lifelines = stack.enter_context(contextlib.closing(Lifelines()))
        for number in range(self._size):
            own = dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(number))
            with (
                self._lifelines.new() as lifeline,
                on_cpus(self._cpus[number]),
            ):
                rank = Rank(
                    number,
                    self._program,
                    shared | own,
                    lifeline.fileno(),
                    self._console,
                    self._routes,
                    has_input=number == 0,
                )
                stack.callback(rank.close)
            self.ranks.append(rank)
            for fd in rank.readers:
                self._selector.register(fd, selectors.EVENT_READ, rank)

        # Imported only now, so that it loads while the ranks do.
        from zmqdist.rendezvous.launcher_store import hosting

        store_stack.enter_context(hosting(endpoint, [rank.process.pid for rank in self.ranks]))

    def _environment(self, endpoint: str) -> dict[str, str]:
        trace_variable()  # makes it absolute before a rank can change its folder
        defaults = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(_free_port()),  # for torch's own rendezvous
        }
        return {
            **environment_for(self._size),
            **{name: value for name, value in defaults.items() if not variable(name)},
            **self._variables,
            "WORLD_SIZE": str(self._size),
            "LOCAL_WORLD_SIZE": str(self._size),
            "ZMQDIST_STORE": endpoint,
        }

    def watch(self, deadline: float, until: Callable[[], object] = lambda: False) -> None:
        """Pass on output and act on failures, until the ranks end or either condition holds."""
        selector = self._selector
        while running := [rank for rank in self.ranks if not rank.ended]:
            now = clock.monotonic()
            if now >= deadline:
                return
            if until():
                return
            if now >= self._kill_at:
                self.end(signal.SIGKILL)
            elif now >= self._term_at:
                self.end(signal.SIGTERM)
            elif now >= self._explain_at:
                self._explain_at = math.inf
                slow = name_ranks(rank.number for rank in running)
                self._console.say(
                    f"waiting for {slow} to end; a second signal kills the job at once"
                )
            closing = len(selector.get_map()) < 3 * len(running)  # an exit is a moment away
            ready = selector.select(_TICK / 10 if closing else _TICK)
            while self._notices:
                self._console.say(self._notices.pop(0))
            self._read(ready)
            for rank in running:
                rank.poll()
                for tagger in rank.taggers:
                    tagger.show_if_paused(now)
            self._act_on_failures()

    def flush_output(self) -> None:
        """Show all that the ranks have written so far, and end their unfinished lines."""
        for _ in range(_MOST_DRAINING_READS):
            if not self._read(self._selector.select(0)):
                break
        for rank in self.ranks:
            for tagger in rank.taggers:
                tagger.finish()

    def _read(self, ready: list[tuple[selectors.SelectorKey, int]]) -> bool:
        for key, _ in ready:
            if not key.data.read(key.fd):
                self._selector.unregister(key.fd)
        return bool(ready)

    def _act_on_failures(self) -> None:
        for failure in self.failures():
            if not self._failed:
                self._failed = True
                for rank in self.ranks:
                    rank.note_first_failure()
            if self._tolerates(failure):
                self._show(failure)
            elif self._kill_at == math.inf:
                self._term_at = min(self._term_at, clock.monotonic() + NOTICE_SECONDS)

    def _error_for(self, first: Failure) -> ProcessFailedError:
        if first.rank in self._shown:
            first = first._replace(traceback="")
        for rank in self.ranks:
            if rank.number in first.blamed and rank.ended_well():
                problem = f"rank {rank.number} ended while others still needed it; {first.error()}"
                return ProcessFailedError(problem, rank.number, 0)
        return first.error()

    def _show(self, failure: Failure) -> None:
        if failure.rank not in self._shown:
            self._shown.add(failure.rank)
            text = failure.traceback or f"{failure.describe()}\n"
            Tagger(failure.rank, "stderr", self._console).feed(
                text.encode(errors="backslashreplace")
            )


def _free_port() -> int:
    try:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            return int(probe.getsockname()[1])
    except OSError:  # no loopback, which zmqdist itself does not need
        return 29500
