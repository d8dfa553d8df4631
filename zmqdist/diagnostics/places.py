"""Says where in the user's own code the ranks are."""

import os
import sys
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from zmqdist.errors import name_ranks

_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_OURS = (f"{_ROOT}/zmqdist/", f"{_ROOT}/shm/", "<frozen ")


class Frame(NamedTuple):
    file: str
    line: int
    function: str


def current_frames() -> list[Frame]:
    """This thread's stack, innermost first."""
    frames, frame = [], sys._getframe().f_back
    while frame:
        frames.append(Frame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
        frame = frame.f_back
    return frames


def users_place(frames: list[Frame]) -> tuple[str, str | None] | None:
    """The innermost "file:line" outside libraries, and the library function that it has called."""
    import sysconfig

    paths = sysconfig.get_paths()
    libraries = tuple(f"{paths[kind]}/" for kind in ("stdlib", "purelib", "platlib"))
    for skipped in (_OURS + libraries, _OURS):  # an installed program is in a library folder too
        for depth, frame in enumerate(frames):
            if not frame.file.startswith(skipped):
                return f"{frame.file}:{frame.line}", frames[depth - 1].function if depth else None
    return None


def merged_lines(texts: Mapping[int, str]) -> Iterable[str]:
    """A line for each different text, which starts with the ranks that have it."""
    ranks_by_text: dict[str, list[int]] = {}
    for rank, text in sorted(texts.items()):
        ranks_by_text.setdefault(text, []).append(rank)
    return (f"  {name_ranks(ranks)}: {text}" for text, ranks in ranks_by_text.items())
