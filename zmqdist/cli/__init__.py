"""The `zmqdist` command. This file declares its options, and hands over to one file per command.

run.py       `zmqdist run`, which turns its options into a `launcher.job.Job`
torchrun.py  declares and reads the options of `run` that come from torchrun
info.py      `zmqdist info`
bench.py     `zmqdist bench`
"""

from __future__ import annotations

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence

from shm import MAX_RANKS
from zmqdist import __version__
from zmqdist.cli import torchrun
from zmqdist.errors import DistError, ProcessFailedError
from zmqdist.host.machine import core_count
from zmqdist.launcher.job import SHUTDOWN_SECONDS
from zmqdist.launcher.output import say

_PIN_OPTIONS = (
    ("--pin", "cores", "give each rank cores of its own"),
    ("--pin=cores", "cores", argparse.SUPPRESS),
    ("--pin=auto", "auto", "bind each rank to one NUMA node, if they divide evenly (the default)"),
    ("--pin=none", "none", "do not bind the ranks"),
)
_NOT_OPTIONS = {"command", "module", "program"}


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="surrogateescape")  # a path may hold any bytes
    arguments, unknown = _parser().parse_known_args(argv)
    try:
        if unknown:
            raise ValueError(_no_such_option(unknown[0], arguments))
        return _act(arguments)
    except (DistError, ValueError) as error:
        say(str(error))
        code = error.exitcode if isinstance(error, ProcessFailedError) else 2
        return 128 - code if code < 0 else code % 256 or 1
    except BrokenPipeError:  # as in `zmqdist run ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "zmqdist", description="torch.distributed for one machine.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"zmqdist {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, help: str, usage: str | None = None) -> argparse.ArgumentParser:
        added = commands.add_parser(
            name, help=help, description=help, usage=usage, allow_abbrev=False
        )
        added.add_argument(
            "-n",
            "-np",  # as mpiexec and torchrun spell it
            "--nprocs",
            "--nproc-per-node",
            "--nproc_per_node",
            default="auto",
            metavar="N",
            help="how many ranks (default: one for each core)",
        )
        return added

    usage = "zmqdist run -n N [options] (script.py | -m module) [arguments ...]"
    run = command("run", "run a script on several ranks", usage)
    info = command("info", "show versions, cores, shared memory, placement and the transport table")
    bench = command("bench", "time the main collectives on this machine")
    bench.add_argument(
        "--scaling",
        nargs="?",
        const="zmqdist-scaling.png",
        metavar="PLOT",
        help="time groups from 2 ranks up to N, and plot that (default: %(const)s)",
    )
    run.add_argument(
        "-m", "--module", dest="module", action="store_true", help="run a module, as python -m does"
    )
    # Each form is an option of its own, or a bare --pin would take the script for its value.
    for option, mode, text in _PIN_OPTIONS:
        for each in (run, info):
            each.add_argument(option, dest="pin", action="store_const", const=mode, help=text)
    run.add_argument(
        "--keep-going", action="store_true", help="let the other ranks go on when one fails"
    )
    run.add_argument("--trace", metavar="FILE", help="write a Chrome trace of all ranks to FILE")
    run.add_argument(
        "--shutdown-timeout",
        default=f"{SHUTDOWN_SECONDS:g}",
        metavar="SECONDS",
        help="how long the ranks get to end after a signal, before SIGKILL (default: %(default)s)",
    )
    run.add_argument(
        "--group-timeout",
        metavar="SECONDS",
        help="how long a rank waits for another, unless the program says (default: 30 min)",
    )
    run.add_argument("--no-tags", action="store_true", help="do not put [rank] before each line")
    run.add_argument(
        "--replace-gloo", action="store_true", help="use zmqdist for torch's gloo groups too"
    )
    torchrun.add_options(run)
    run.add_argument("program", nargs=argparse.REMAINDER, help="the script, then its arguments")
    return parser


def _no_such_option(word: str, arguments: argparse.Namespace) -> str:
    import difflib

    options = [f"--{name.replace('_', '-')}" for name in vars(arguments).keys() - _NOT_OPTIONS]
    typed = word.partition("=")[0].lower().replace("_", "-")
    near = difflib.get_close_matches(typed, options, n=1, cutoff=0.8)
    near = near or sorted(option for option in options if len(typed) > 4 and typed[2:] in option)
    advice = f"did you mean {near[0]}?" if near else f"see zmqdist {arguments.command} --help"
    return f"unrecognized argument {word!r}; {advice}"


def _number_of_ranks(text: str) -> int:
    if text.strip().lower() in ("auto", "cpu"):
        return min(core_count(), MAX_RANKS)
    if text.strip().lower() in ("gpu", "xpu"):
        raise ValueError(f"zmqdist is CPU only, so give a number of ranks in place of {text!r}")
    if not text.strip().isdecimal() or not 1 <= int(text) <= MAX_RANKS:
        raise ValueError(f"the number of ranks must be from 1 to {MAX_RANKS}, not {text}")
    return int(text)


def _act(arguments: argparse.Namespace) -> int:
    """Each command's module loads only when needed, so that `run` does not wait for numpy."""
    ranks = _number_of_ranks(arguments.nprocs)
    if arguments.command == "run":
        from zmqdist.cli.run import run

        return run(arguments, ranks)
    if arguments.command == "info":
        from zmqdist.cli import info

        info.show(ranks, arguments.pin)
    else:
        from zmqdist.cli import bench

        bench.show_scaling(ranks, arguments.scaling) if arguments.scaling else bench.show(ranks)
    return 0
