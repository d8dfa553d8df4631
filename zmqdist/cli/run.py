"""`zmqdist run`: a script or module on several ranks, with signals passed on."""

import argparse
import contextlib
import os
import signal
from collections.abc import Iterator

from zmqdist.base.units import read_seconds
from zmqdist.host.variables import shm_threshold_variable, trace_variable
from zmqdist.launcher.job import Job
from zmqdist.launcher.output import say

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_FORWARDED = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGCONT)


def run(arguments: argparse.Namespace, size: int) -> int:
    program = arguments.program[arguments.program[:1] == ["--"] :]
    if not program:
        raise ValueError("name a script to run, as in: zmqdist run -n 4 script.py")
    if not arguments.module:
        _check_script(program[0])
    seconds = read_seconds(arguments.shutdown_timeout, "--shutdown-timeout")
    shm_threshold_variable()  # a bad value gets one line now, not a traceback on each rank
    kind = "module" if arguments.module else "script"
    job = Job([kind, *program], size, tolerates=lambda _: arguments.keep_going, pin=arguments.pin)
    received: list[int] = []

    def end(number: int, _: object) -> None:
        job.end(signal.SIGKILL, 0) if received else job.shut_down(number, seconds)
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


def _check_script(path: str) -> None:
    """As for `python`, it may be a folder or a zip file that has a `__main__.py`."""
    if os.path.isdir(path):
        if not os.path.isfile(os.path.join(path, "__main__.py")):
            raise ValueError(f"{path!r} is a folder with no __main__.py; name a script in it")
    elif not os.path.isfile(path):
        advice = "; leave that word out" if path in ("python", "python3") else ""
        raise ValueError(f"there is no script {path!r}{advice}")


@contextlib.contextmanager
def _traced(option: str | None) -> Iterator[None]:
    if option:
        os.environ["ZMQDIST_TRACE"] = option
    if not (path := trace_variable()):
        yield
        return
    from zmqdist.diagnostics.trace import Trace

    trace = Trace(path)
    try:
        yield
    finally:
        say(f"the trace is in {trace.path}; {trace.summary_text()}")
