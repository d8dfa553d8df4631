"""Passes on the ranks' output in whole lines, each tagged with its rank."""

import re
import select
import sys
from typing import BinaryIO

_LONGEST_LINE = 16 * 2**20
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)")  # a carriage return ends a progress bar's line


class Tagger:
    """For one stream of one rank. `stream` is "stdout" or "stderr"."""

    def __init__(self, rank: int, stream: str) -> None:
        self._tag = b"[%d] " % rank
        self._stream = stream
        self._unfinished = bytearray()

    def feed(self, data: bytes) -> None:
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
        if end:
            lines = _LINE.findall(bytes(self._unfinished) + data[:end])
            self._unfinished.clear()
            write(self._stream, b"".join(self._tag + line for line in lines))
        self._unfinished += data[end:]
        if len(self._unfinished) > _LONGEST_LINE:
            self.finish()

    def finish(self) -> None:
        if self._unfinished:
            self.feed(b"\n")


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
