"""The launcher's side of one rank: its process, its pipes, and how it ended."""

from __future__ import annotations

import contextlib
import marshal
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from zmqdist.base import clock
from zmqdist.errors import ProcessFailedError
from zmqdist.host.process import Process
from zmqdist.launcher import terminal
from zmqdist.launcher.output import STREAMS, Console, Route, Routes, Tagger
from zmqdist.private.cpython import interpreter_flags

_BOOTSTRAP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "bootstrap.py")
_READ_BYTES, _MOST_READS = 2**16, 16  # allocating for a longer read takes system calls
_CHILDREN_SECONDS = 1.0  # between SIGTERM and SIGKILL, for what a rank leaves running


class Failure(NamedTuple):
    """How a rank failed. The fields are ordered so that the likeliest first cause sorts first."""

    secondary: bool
    """It failed only because another rank had."""
    time_is_exact: bool
    """False for a sudden death that may be older than `time`, which is when it was noticed."""
    time: float
    rank: int
    exitcode: int
    traceback: str
    blamed: Sequence[int] = ()
    exception: bytes | None = None
    """What a task raised, pickled."""

    def describe(self) -> str:
        if self.traceback:
            return f"failed:\n\n{self.traceback.rstrip()}"
        if self.exitcode < 0:
            return f"was killed by {signal_name(-self.exitcode)}"
        return f"exited with code {self.exitcode}"

    def error(self) -> ProcessFailedError:
        error = ProcessFailedError(f"rank {self.rank} {self.describe()}", self.rank, self.exitcode)
        if self.exception:
            import pickle

            from zmqdist.serialization.exceptions import rebuild

            error.__cause__ = rebuild(pickle.loads(self.exception))
        return error


def signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def _sink(tagger: Tagger, route: Route) -> Callable[[bytes], None]:
    def feed(data: bytes) -> None:
        if route.log_file:
            with open(route.log_file, "ab") as file:
                file.write(data)
        if route.shown:
            tagger.feed(data)

    return feed


class Rank:
    def __init__(
        self,
        number: int,
        program: Sequence[str],
        env: Mapping[str, str],
        lifeline: int,
        console: Console,
        routes: Routes,
        has_input: bool,
    ) -> None:
        self.number = number
        self.has_started_task = False
        self.result: bytes | None = None
        self.kept: Any = [], ([], [])
        """What its tasks have done to the globals; see serialization/kept_globals.py."""
        self.batch_seconds: list[float] = []
        """For a pool's worker: how long each batch has taken, which its caller has yet to hear."""
        self.raised: Failure | None = None
        """The exception of a task after which the rank stays."""
        self.failure: Failure | None = None
        self.stacks_fd: int | None = None
        """The rank's own descriptor for the file that it writes its stacks to; see stacks.py."""
        self.ended = False
        self._signalled = self._outlived_first_failure = False
        self._unread = bytearray()
        self._children_end_at: float | None = None

        self.taggers = [Tagger(number, stream, console) for stream in STREAMS]
        sinks = [_sink(each, routes.get((number, each.stream), Route())) for each in self.taggers]
        out, err = (terminal.open_output(each.stream, len(each.tag)) for each in self.taggers)
        self.channel, their_end = socket.socketpair()
        self.readers: dict[int, Callable[[bytes], None]] = {
            out[0]: sinks[0],
            err[0]: sinks[1],
            self.channel.fileno(): self._feed_reports,
        }
        self._open_outputs = {out[0], err[0]}
        os.set_blocking(their_end.fileno(), True)  # a default timeout for sockets undoes that
        try:
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    *interpreter_flags(),
                    _BOOTSTRAP,
                    str(lifeline),
                    str(their_end.fileno()),
                    *program,
                ],
                env=env,
                stdin=None if has_input else subprocess.DEVNULL,
                stdout=out[1],
                stderr=err[1],
                pass_fds=(lifeline, their_end.fileno()),
            )
        except BaseException:
            self.close_pipes()
            raise
        finally:
            for fd in (out[1], err[1], their_end.detach()):
                os.close(fd)
        for fd in self.readers:
            os.set_blocking(fd, False)

    def read(self, fd: int) -> bool:
        """False once the pipe has closed."""
        for _ in range(_MOST_READS):
            try:
                data = os.read(fd, _READ_BYTES)
            except BlockingIOError:
                break
            except OSError:  # a terminal closes this way, and so does a socket with an unread task
                data = b""
            self.readers[fd](data)
            if not data:
                self._open_outputs.discard(fd)
                return False
            if len(data) < _READ_BYTES:
                break
        return True

    def poll(self) -> None:
        """Notice the process's end, and take along whatever it had started.

        Children that share its output get a moment to clean up. One of them may be
        multiprocessing's resource tracker, which frees the rank's shared memory.
        """
        if self.ended or (self._children_end_at is None and not self._notice_exit()):
            return
        if self._open_outputs and clock.monotonic() < (self._children_end_at or 0):
            return
        self._kill(signal.SIGKILL, with_children=True)
        self.process.wait()
        self.ended = True
        for tagger in self.taggers:
            tagger.finish()

    def resize_terminals(self) -> None:
        for tagger, fd in zip(self.taggers, self.readers, strict=False):
            terminal.copy_size(tagger.stream, fd, len(tagger.tag))

    def note_first_failure(self) -> None:
        """Some rank has just failed. Unless this one is dying already, it is not the cause."""
        self._outlived_first_failure = not self.ended and not Process.of(self.process.pid).is_dead()

    def ended_well(self) -> bool:
        return self.ended and not self._signalled and self.process.returncode == 0

    def send_signal(self, number: int, ending: bool, with_children: bool = False) -> None:
        """With `ending`, whatever happens to the rank from now on is not its own failure."""
        if not self.ended and self._children_end_at is None:
            self._signalled |= ending
            self._kill(number, with_children)
            if ending:
                self._kill(signal.SIGCONT, with_children=True)

    def close(self) -> None:
        if not self.ended:
            self._signalled = True
            self._kill(signal.SIGKILL, with_children=True)
        self.process.wait()
        self.ended = True
        self.close_pipes()
        self.readers = {}  # a cycle, whose collection would run `Popen.__del__` on any thread
        with contextlib.suppress(BrokenPipeError):
            for tagger in self.taggers:
                tagger.finish()

    def _notice_exit(self) -> bool:
        flags = os.WEXITED | os.WNOHANG | os.WNOWAIT  # unreaped, its id cannot be reused
        try:
            if not (status := os.waitid(os.P_PID, self.process.pid, flags)):
                return False
            code = status.si_status if status.si_code == os.CLD_EXITED else -status.si_status
        except ChildProcessError:  # the caller ignores SIGCHLD, so the code is lost
            code = self.process.wait()
        self._children_end_at = clock.monotonic() + _CHILDREN_SECONDS
        for number in (signal.SIGTERM, signal.SIGCONT):
            self._kill(number, with_children=True)
        for fd in self.readers:
            self.read(fd)
        if code and not self.failure and not self._signalled:
            time_is_exact = self._outlived_first_failure
            self.failure = Failure(False, time_is_exact, clock.monotonic(), self.number, code, "")
        return True

    def _kill(self, number: int, with_children: bool) -> None:
        pid = self.process.pid
        with contextlib.suppress(ProcessLookupError):
            if with_children and os.getpgid(pid) == pid:  # it may not have made its group yet
                os.killpg(pid, number)
            else:
                os.kill(pid, number)

    def close_pipes(self) -> None:
        if self.channel.fileno() >= 0:
            self.channel.detach()
            for fd in self.readers:
                os.close(fd)

    def _feed_reports(self, data: bytes) -> None:
        self._unread += data
        while len(self._unread) >= (end := 8 + int.from_bytes(self._unread[:8], "little")):
            kind, *details = marshal.loads(self._unread[8:end])
            del self._unread[:end]
            if kind == "batch":
                self.batch_seconds += details
            elif kind == "started":
                self.has_started_task = True
            elif kind == "result":
                self.result = details[0]
            elif kind == "kept":
                self.kept = details
            elif kind == "stacks":
                self.stacks_fd = details[0]
            elif kind == "raised":
                self.raised = self._reported_failure(*details)
            elif not self._signalled:
                self.failure = self._reported_failure(*details)

    def _reported_failure(
        self, when: float, code: int, traceback: str, blamed: list[int], exception: bytes | None
    ) -> Failure:
        return Failure(bool(blamed), True, when, self.number, code, traceback, blamed, exception)
