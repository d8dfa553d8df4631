"""`zmqdist run`: a script or module on several ranks, with signals passed on."""

import argparse
import contextlib
import os
import shutil
import signal
from collections.abc import Iterator

from zmqdist.base.units import read_seconds
from zmqdist.cli import torchrun
from zmqdist.errors import ProcessFailedError
from zmqdist.host.variables import group_timeout_variable, shm_threshold_variable, trace_variable
from zmqdist.launcher.job import Job
from zmqdist.launcher.output import say

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_FORWARDED = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGCONT, signal.SIGWINCH)


def run(arguments: argparse.Namespace, size: int) -> int:
    program = _program(arguments)
    seconds = read_seconds(arguments.shutdown_timeout, "--shutdown-timeout")
    settings, variables = torchrun.Settings(arguments, size), _variables(arguments)
    if settings.log_folder:
        say(f"the logs are in {settings.log_folder}")
    received: list[int] = []
    with _traced(arguments.trace):
        for attempt in range(settings.max_restarts + 1):
            job = Job(
                program,
                size,
                variables=settings.variables(attempt) | variables,
                tolerates=lambda _: arguments.keep_going,
                pin=arguments.pin,
                tags=not arguments.no_tags,
                routes=settings.routes(attempt),
            )
            _pass_signals_to(job, seconds, received)
            if received:
                break
            try:
                with job:
                    job.finish()
                break
            except ProcessFailedError as error:
                if received or attempt == settings.max_restarts:
                    raise
                say(f"{error}\n\nrestart {attempt + 1} of {settings.max_restarts}")
    return 128 + received[0] if received else 0


def _program(arguments: argparse.Namespace) -> list[str]:
    """The end of bootstrap.py's command line."""
    program = arguments.program[arguments.program[:1] == ["--"] :]
    if not program:
        raise ValueError("name a script to run, as in: zmqdist run -n 4 script.py")
    if arguments.no_python:
        if arguments.module:
            raise ValueError("-m runs a Python module, so it cannot go with --no-python")
        if not shutil.which(program[0]):
            raise ValueError(f"there is no executable {program[0]!r}")
        return ["command", *program]
    if arguments.module:
        return ["module", *program]
    _check_script(program[0])
    return ["script", *program]


def _variables(arguments: argparse.Namespace) -> dict[str, str]:
    """A bad value gets one line now, and not a traceback on each rank."""
    variables = {"ZMQDIST_REPLACE_GLOO": "1"} if arguments.replace_gloo else {}
    shm_threshold_variable()
    if arguments.group_timeout is None:
        group_timeout_variable()
    else:
        seconds = read_seconds(arguments.group_timeout, "--group-timeout")
        variables["ZMQDIST_GROUP_TIMEOUT"] = str(seconds)
    return variables


def _pass_signals_to(job: Job, seconds: float, received: list[int]) -> None:
    """Signals that end the job are noted in `received`. A second one kills it."""

    def end(number: int, _: object) -> None:
        received.append(number)
        if len(received) > 1:
            job.end(signal.SIGKILL, 0)
        else:
            job.shut_down(number, seconds)

    def suspend(number: int, _: object) -> None:
        job.forward(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)

    for number in _ENDING:
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, end)
    for number in _FORWARDED:
        signal.signal(number, lambda number, _: job.forward(number))
    signal.signal(signal.SIGTSTP, suspend)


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
