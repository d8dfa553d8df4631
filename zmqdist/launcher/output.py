"""Passes on the ranks' output in whole lines, each tagged with its rank.

Where a person is watching, a line that stays unfinished for a moment is shown too, since it may be
a prompt or a progress bar. What its rank writes next then continues it, unless another rank's
output has come between.
"""

from __future__ import annotations

import re
import select
import sys
import time
from collections.abc import Mapping
from typing import BinaryIO, NamedTuple

from zmqdist.launcher.terminal import is_terminal

STREAMS = ("stdout", "stderr")
_LONGEST_LINE = 16 * 2**20
_PAUSE_SECONDS = 0.05
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)")  # a carriage return ends a progress bar's line


class Console:
    """The launcher's own two streams, as all the ranks of a job share them."""

    def __init__(self, tags: bool = True) -> None:
        self.tags = tags
        self.open_line: Tagger | None = None
        """The one whose unfinished line is the last thing shown."""

    def end_line(self) -> None:
        tagger, self.open_line = self.open_line, None
        if tagger:
            write(tagger.stream, b"\n")

    def say(self, sentence: str) -> None:
        self.end_line()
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
        self._is_watched = _is_watched(stream)

    def feed(self, data: bytes) -> None:
        if not self._unfinished:
            self._unfinished_since = time.monotonic()
        is_continued = self._console.open_line is self
        if self._unfinished.endswith(b"\r"):  # kept until now, in case a newline followed
            data = bytes([self._unfinished.pop()]) + data
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
        if end:
            lines = _LINE.findall(bytes(self._unfinished) + data[:end])
            self._unfinished.clear()
            self._unfinished_since = time.monotonic()
            self._show(self.tag.join(lines), leaves_open=False)
        self._unfinished += data[end:]
        if is_continued and not data[:end].endswith(b"\n"):  # as typed text is echoed
            self._show_unfinished()
        if len(self._unfinished) > _LONGEST_LINE:
            self.finish()

    def show_if_paused(self, now: float) -> None:
        if self._unfinished and self._is_watched and now - self._unfinished_since > _PAUSE_SECONDS:
            self._show_unfinished()

    def finish(self) -> None:
        if self._unfinished or self._console.open_line is self:
            self.feed(b"\n")

    def _show_unfinished(self) -> None:
        if text := bytes(self._unfinished).removesuffix(b"\r"):
            del self._unfinished[: len(text)]
            self._show(text, leaves_open=True)

    def _show(self, text: bytes, leaves_open: bool) -> None:
        if self._console.open_line is not self:
            self._console.end_line()
            text = self.tag + text
        self._console.open_line = self if leaves_open else None
        write(self.stream, text)


def _is_watched(stream_name: str) -> bool:
    """A terminal, a notebook, or a pipe from a job that reads from a terminal."""
    stream = getattr(sys, stream_name)
    return is_terminal(stream) or is_terminal(sys.stdin) or "ipykernel" in type(stream).__module__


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
