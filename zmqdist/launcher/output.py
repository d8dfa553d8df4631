"""Passes on the ranks' output in whole lines, each tagged with its rank."""

import re
import sys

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
            self._write(b"".join(self._tag + line for line in lines))
        self._unfinished += data[end:]
        if len(self._unfinished) > _LONGEST_LINE:
            self.finish()

    def finish(self) -> None:
        if self._unfinished:
            self.feed(b"\n")

    def _write(self, data: bytes) -> None:
        stream = getattr(sys, self._stream)
        if stream is None:
            return
        if hasattr(stream, "buffer"):
            stream.flush()
            stream.buffer.write(data)
        else:  # a notebook's
            stream.write(data.decode(errors="replace"))
        stream.flush()
