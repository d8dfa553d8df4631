"""The launcher's side of one rank: its process, its pipes, and how it ended."""

from __future__ import annotations

import contextlib
import marshal
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from zmqdist.errors import ProcessFailedError
from zmqdist.host.process import Process
from zmqdist.launcher.output import Tagger

_BOOTSTRAP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "bootstrap.py")


class Failure(NamedTuple):
    """Ordered so that the likeliest first cause is the least."""

    echo: bool
    timely: bool
    """False for a sudden death that may be older than `time`, which is when it was noticed."""
    time: float
    rank: int
    exitcode: int
    traceback: str
    blamed: Sequence[int] = ()

    def fate(self) -> str:
        if self.traceback:
            return f"failed:\n\n{self.traceback.rstrip()}"
        if self.exitcode < 0:
            return f"was killed by {signal_name(-self.exitcode)}"
        return f"exited with code {self.exitcode}"

    def error(self) -> ProcessFailedError:
        return ProcessFailedError(f"rank {self.rank} {self.fate()}", self.rank, self.exitcode)


def signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


class Rank:
    def __init__(
        self, number: int, program: Sequence[str], env: Mapping[str, str], fds: Sequence[int]
    ) -> None:
        self.number = number
        self.result: bytes | None = None
        self.failure: Failure | None = None
        self.ended = False
        self._signalled = self._outlived_first_failure = False
        self._unread = bytearray()
        self._taggers = [Tagger(number, "stdout"), Tagger(number, "stderr")]

        (lifeline, self._lifeline), out, err, reports = (os.pipe() for _ in range(4))
        self.readers: dict[int, Callable[[bytes], None]] = {
            out[0]: self._taggers[0].feed,
            err[0]: self._taggers[1].feed,
            reports[0]: self._feed_reports,
        }
        try:
            self.process = subprocess.Popen(
                [sys.executable, _BOOTSTRAP, str(lifeline), str(reports[1]), *program],
                env=env,
                stdin=None if number == 0 else subprocess.DEVNULL,
                stdout=out[1],
                stderr=err[1],
                pass_fds=(lifeline, reports[1], *fds),
            )
        except BaseException:
            self._close_pipes()
            raise
        finally:
            for fd in (lifeline, out[1], err[1], reports[1]):
                os.close(fd)
        for fd in self.readers:
            os.set_blocking(fd, False)

    def read(self, fd: int) -> bool:
        """False once the pipe has closed."""
        try:
            data = os.read(fd, 2**20)
        except BlockingIOError:
            return True
        self.readers[fd](data)
        return bool(data)

    def poll(self) -> None:
        """Notice the process's end, and take along whatever it had started."""
        flags = os.WEXITED | os.WNOHANG | os.WNOWAIT  # unreaped, its id cannot be reused
        with contextlib.suppress(ChildProcessError):
            if self.ended or not os.waitid(os.P_PID, self.process.pid, flags):
                return
            self._kill(signal.SIGKILL)
        code, self.ended = self.process.wait(), True
        for fd in self.readers:
            self.read(fd)
        for tagger in self._taggers:
            tagger.finish()
        if code and not self.failure and not self._signalled:
            timely = self._outlived_first_failure
            self.failure = Failure(False, timely, time.monotonic(), self.number, code, "")

    def note_first_failure(self) -> None:
        """Some rank has just failed. Unless this one is dying already, it is not the cause."""
        self._outlived_first_failure = not self.ended and not Process.of(self.process.pid).is_dead()

    def ended_well(self) -> bool:
        return self.ended and not self._signalled and self.process.returncode == 0

    def send_signal(self, number: int, ending: bool) -> None:
        """With `ending`, whatever happens to the rank from now on is not its own failure."""
        if not self.ended:
            self._signalled |= ending
            self._kill(number)
            if ending:
                self._kill(signal.SIGCONT)

    def close(self) -> None:
        self.send_signal(signal.SIGKILL, ending=True)
        self.process.wait()
        self.ended = True
        self._close_pipes()
        with contextlib.suppress(BrokenPipeError):
            for tagger in self._taggers:
                tagger.finish()

    def _kill(self, number: int) -> None:
        try:
            os.killpg(self.process.pid, number)
        except ProcessLookupError:  # it has not made its process group yet
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.process.pid, number)

    def _close_pipes(self) -> None:
        for fd in (self._lifeline, *self.readers):
            os.close(fd)

    def _feed_reports(self, data: bytes) -> None:
        self._unread += data
        while len(self._unread) >= (end := 8 + int.from_bytes(self._unread[:8], "little")):
            kind, *details = marshal.loads(self._unread[8:end])
            del self._unread[:end]
            if kind == "result":
                self.result = details[0]
            elif not self._signalled:
                when, code, traceback, blamed = details
                echo = bool(blamed)
                self.failure = Failure(echo, True, when, self.number, code, traceback, blamed)
