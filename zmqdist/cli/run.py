"""`zmqdist run`: a script or module on several ranks, with signals passed on."""

import argparse
import contextlib
import os
import signal
import sys
from collections.abc import Iterator

from zmqdist.host.variables import shm_threshold_variable
from zmqdist.launcher.job import Job
from zmqdist.units import variable

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_FORWARDED = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGCONT)


def run(arguments: argparse.Namespace, size: int) -> int:
    program = arguments.program[arguments.program[:1] == ["--"] :]
    if not program:
        raise ValueError("name a script to run, as in: zmqdist run -n 4 script.py")
    if not arguments.module and not os.path.isfile(program[0]):
        advice = "; leave that word out" if program[0] in ("python", "python3") else ""
        raise ValueError(f"there is no script {program[0]!r}{advice}")
    shm_threshold_variable()  # a bad value gets one line now, not a traceback on each rank
    kind = "module" if arguments.module else "script"
    job = Job([kind, *program], size, tolerates=lambda _: arguments.keep_going, pin=arguments.pin)
    received: list[int] = []

    def end(number: int, _: object) -> None:
        job.end(signal.SIGKILL if received else number)
        received.append(number)

    def suspend(number: int, _: object) -> None:
        job.forward(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)

    for number in _ENDING:
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, end)
    for number in _FORWARDED:
        signal.signal(number, lambda number, _: job.forward(number))
    signal.signal(signal.SIGTSTP, suspend)
    with _traced(arguments.trace), job:
        job.finish()
    return 128 + received[0] if received else 0


@contextlib.contextmanager
def _traced(path: str | None) -> Iterator[None]:
    path = path or variable("ZMQDIST_TRACE")
    if not path:
        yield
        return
    from zmqdist.trace import Trace

    trace = Trace(os.path.abspath(os.path.expanduser(path.strip())))
    os.environ["ZMQDIST_TRACE"] = trace.path
    try:
        yield
    finally:
        print(f"zmqdist: the trace is in {trace.path}; {trace.verdict()}", file=sys.stderr)
