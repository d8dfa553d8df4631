"""Passes on the ranks' output in whole lines, each tagged with its rank.

Where a person may be watching, a line that stays unfinished for a moment is shown too, since it may
be a prompt or a progress bar. What its rank writes next then continues it, unless another rank's
output has come between. A program that reads the output needs every line in one piece, so anywhere
but on a screen such a line is written again once it is whole.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
import select
import stat
import sys
from collections.abc import Mapping
from typing import BinaryIO, NamedTuple

from zmqdist.base import clock
from zmqdist.launcher.terminal import is_terminal

STREAMS = ("stdout", "stderr")
_LONGEST_LINE = 16 * 2**20
_LONGEST_PROMPT = 4096  # a longer unfinished line is data, except on a screen
_PAUSE_SECONDS = 0.05
_PIPE_PAUSE_SECONDS = 0.5  # longer than a busy machine takes between the writes of one `print`
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)")  # a carriage return ends a progress bar's line


class Console:
    """The launcher's own two streams, as all the ranks of a job share them."""

    def __init__(self, tags: bool = True) -> None:
        self.tags = tags
        self._open_lines: dict[str, Tagger | None] = {}
        self._places = {name: "both" if _streams_are_joined() else name for name in STREAMS}

    def open_line(self, stream: str) -> Tagger | None:
        """The one whose unfinished line is the last thing shown where that stream goes."""
        return self._open_lines.get(self._places[stream])

    def set_open_line(self, stream: str, tagger: Tagger | None) -> None:
        self._open_lines[self._places[stream]] = tagger

    def end_line(self, stream: str) -> None:
        if tagger := self.open_line(stream):
            self.set_open_line(stream, None)
            write(tagger.stream, b"\n")

    def say(self, sentence: str) -> None:
        self.end_line("stderr")
        say(sentence)


class Route(NamedTuple):
    """Where one stream of one rank goes."""

    shown: bool = True
    log_file: str | None = None


Routes = Mapping[tuple[int, str], Route]


class Tagger:
    """For one stream of one rank. `stream` is "stdout" or "stderr"."""

    def __init__(self, rank: int, stream: str, console: Console | None = None) -> None:
        self.stream, self._console = stream, console or Console()
        self.tag = b"[%d] " % rank if self._console.tags else b""
        self._unfinished = bytearray()
        self._unfinished_since = 0.0
        self._is_on_screen = _is_screen(stream)
        self._pause = _pause_for(stream)
        self._shown_start = bytearray()
        """What has been shown of the current line, if that may have to be written again."""
        self._was_cut = False

    def feed(self, data: bytes) -> None:
        if not self._unfinished:
            self._unfinished_since = clock.monotonic()
        is_continued = self._has_open_line()
        if self._unfinished.endswith(b"\r"):  # kept until now, in case a newline followed
            data = bytes([self._unfinished.pop()]) + data
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
        if end:
            lines = _LINE.findall(bytes(self._unfinished) + data[:end])
            self._unfinished.clear()
            self._unfinished_since = clock.monotonic()
            self._show(self.tag.join(lines), leaves_open=False)
        self._unfinished += data[end:]
        if is_continued and not data[:end].endswith(b"\n"):  # as typed text is echoed
            self._show_unfinished()
        if len(self._unfinished) > _LONGEST_LINE:
            self.finish()

    def show_if_paused(self, now: float) -> None:
        if self._unfinished and now - self._unfinished_since > self._pause:
            self._show_unfinished()

    def finish(self) -> None:
        if self._unfinished or self._has_open_line():
            self.feed(b"\n")

    def _has_open_line(self) -> bool:
        return self._console.open_line(self.stream) is self

    def _show_unfinished(self) -> None:
        if (
            len(self._shown_start) + len(self._unfinished) > _LONGEST_PROMPT
            and not self._is_on_screen
        ):
            return
        if text := bytes(self._unfinished).removesuffix(b"\r"):
            del self._unfinished[: len(text)]
            self._show(text, leaves_open=True)

    def _show(self, text: bytes, leaves_open: bool) -> None:
        is_continued = self._has_open_line()
        self._was_cut |= bool(self._shown_start) and not is_continued
        if not leaves_open:
            if self._was_cut:
                text, is_continued = bytes(self._shown_start) + text, False
            self._shown_start, self._was_cut = bytearray(), False
        elif not self._is_on_screen:
            self._shown_start += text
        if not is_continued:
            self._console.end_line(self.stream)
            text = self.tag + text
        self._console.set_open_line(self.stream, self if leaves_open else None)
        write(self.stream, text)


def _is_screen(stream_name: str) -> bool:
    """A terminal or a notebook."""
    stream = getattr(sys, stream_name)
    return is_terminal(stream) or "ipykernel" in type(stream).__module__


def _pause_for(stream_name: str) -> float:
    """For how long a line may stay unfinished before it is shown."""
    if _is_screen(stream_name) or is_terminal(sys.stdin):
        return _PAUSE_SECONDS
    with contextlib.suppress(AttributeError, OSError, ValueError):  # it is not a real file
        if not stat.S_ISREG(os.fstat(getattr(sys, stream_name).fileno()).st_mode):
            return _PIPE_PAUSE_SECONDS
    return math.inf


def _streams_are_joined() -> bool:
    try:
        return os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
    except (AttributeError, OSError, ValueError):
        return True


def write(stream_name: str, data: bytes) -> None:
    """To "stdout" or "stderr", whole even if whoever started us has made that non-blocking."""
    stream = getattr(sys, stream_name)
    if hasattr(stream, "buffer"):
        _flush(stream)
        _write_all(stream.buffer, memoryview(data))
        _flush(stream)
    elif stream is not None:  # a notebook's
        stream.write(data.decode(errors="replace"))
        stream.flush()


def _write_all(file: BinaryIO, data: memoryview) -> None:
    while True:
        try:
            data = data[file.write(data) or 0 :]  # an unbuffered file says None when it is full
        except BlockingIOError as full:
            data = data[full.characters_written :]
        if not data:
            return
        _await_room(file)


def _flush(file: BinaryIO) -> None:
    while True:
        try:
            return file.flush()
        except BlockingIOError:
            _await_room(file)


def _await_room(file: BinaryIO) -> None:
    poller = select.poll()
    poller.register(file, select.POLLOUT)
    poller.poll()


def say(sentence: str) -> None:
    """A message from the launcher itself."""
    write("stderr", f"zmqdist: {sentence}\n".encode(errors="backslashreplace"))
