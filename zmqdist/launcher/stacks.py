"""Asks the ranks where they are. It works even on a rank that holds the GIL."""

import contextlib
import itertools
import re
import signal
import time
from collections.abc import Iterable

from zmqdist.base import clock
from zmqdist.diagnostics.places import Frame, merged_lines, users_place
from zmqdist.launcher.rank import Rank

# bootstrap.py registers the first signal of each. Reading the stack of another thread that is
# running can crash a rank, so `ALL_THREADS` is only for ranks that are about to be killed.
_ONE_THREAD, ALL_THREADS = [signal.SIGURG], [signal.SIGRTMIN + 1, signal.SIGCONT]
_ANSWER_SECONDS = 0.5
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)\n', re.MULTILINE)
_ESCAPE = re.compile(r"\\x[0-9a-f]{2}|\\u[0-9a-f]{4}|\\U000[0-9a-f]{5}")


def ask(ranks: Iterable[Rank], signals: Iterable[int], seconds: float) -> dict[Rank, str]:
    """Send the signals, and return what each rank has written once all have finished."""
    earlier = {rank: len(_read(rank)) for rank in ranks if rank.stacks_fd and not rank.ended}
    for rank, number in itertools.product(earlier, signals):
        rank.send_signal(number, ending=False)
    deadline, stacks = clock.monotonic() + seconds, dict.fromkeys(earlier, "")
    while earlier and clock.monotonic() < deadline:
        time.sleep(seconds / 100)
        before, stacks = stacks, {rank: _read(rank)[start:] for rank, start in earlier.items()}
        if stacks == before and all(_is_whole(stack) for stack in stacks.values()):
            break
    return stacks


def where_are(ranks: Iterable[Rank]) -> str | None:
    """A report with one line for each place, or None if no rank is in the user's code."""
    places = {}
    for rank, stack in ask(ranks, _ONE_THREAD, _ANSWER_SECONDS).items():
        frames = [Frame(_unescaped(f), int(n), name) for f, n, name in _FRAME.findall(stack)]
        if place := users_place(frames):
            places[rank.number] = f"{place[0]}, in {place[1]}" if place[1] else place[0]
    return "\n".join(["interrupted here:", *merged_lines(places)]) if places else None


def _read(rank: Rank) -> str:
    with (
        contextlib.suppress(OSError),
        open(f"/proc/{rank.process.pid}/fd/{rank.stacks_fd}") as file,
    ):
        return file.read(2**20)
    return ""


def _is_whole(stack: str) -> bool:
    return stack.endswith("\n") and _FRAME.search(stack) is not None


def _unescaped(path: str) -> str:
    """faulthandler writes what is not ASCII as Python's escapes."""
    return _ESCAPE.sub(lambda match: chr(int(match[0][2:], 16)), path)
