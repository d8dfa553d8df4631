"""The `zmqdist` command."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from shm import MAX_RANKS
from zmqdist import __version__
from zmqdist.errors import DistError, ProcessFailedError
from zmqdist.host.machine import usable_cores
from zmqdist.launcher.job import Job

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_FORWARDED = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGCONT)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        status: int = arguments.action(arguments)
    except (DistError, ValueError) as error:
        print(f"zmqdist: {error}", file=sys.stderr)
        code = error.exitcode if isinstance(error, ProcessFailedError) else 2
        return 128 - code if code < 0 else code % 256 or 1
    except BrokenPipeError:  # as in `zmqdist run ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "zmqdist", description="torch.distributed for one machine.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"zmqdist {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    run = commands.add_parser(
        "run",
        help="run a script on several ranks",
        usage="zmqdist run -n N [options] (script.py | -m module) [arguments ...]",
        allow_abbrev=False,
    )
    run.set_defaults(action=_run)
    run.add_argument(
        "-n", "--nprocs", type=int, metavar="N", help="how many ranks (default: one for each core)"
    )
    run.add_argument(
        "-m", dest="module", action="store_true", help="run a module, as python -m does"
    )
    run.add_argument("--pin", action="store_true", help="give each rank its own share of the cores")
    run.add_argument(
        "--keep-going", action="store_true", help="let the other ranks go on when one fails"
    )
    run.add_argument("program", nargs=argparse.REMAINDER, help="the script, then its arguments")
    return parser


def _run(arguments: argparse.Namespace) -> int:
    program = arguments.program[arguments.program[:1] == ["--"] :]
    if not program:
        raise ValueError("name a script to run, as in: zmqdist run -n 4 script.py")
    if not arguments.module and not os.path.isfile(program[0]):
        raise ValueError(f"there is no script {program[0]!r}")
    size = min(len(usable_cores()), MAX_RANKS) if arguments.nprocs is None else arguments.nprocs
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
    with job:
        job.finish()
    return 128 + received[0] if received else 0
