"""Warns when every rank of a job has been waiting for the others for a long time.

Each rank has a record in shared memory. It writes there only from the checks between the sleeps of
a long wait, so a healthy call costs nothing. A record is not cleared when its wait ends: it simply
stops being renewed.
"""

import logging
import math
import mmap
import struct

from zmqdist.base import clock
from zmqdist.diagnostics.places import current_frames, merged_lines, users_place

WARNING_SECONDS = 10.0
RECORD_BYTES = 512

_VALID_SECONDS = 1.0  # a waiting rank renews its record several times in this time
_TIMES = struct.Struct("<dd")  # when the wait began, and until when the record is valid
_log = logging.getLogger("zmqdist")


class StallWatch:
    """`memory` has a record for each rank of the job, and is shared by all their groups."""

    def __init__(self, memory: mmap.mmap, rank: int) -> None:
        self._memory, self._rank = memory, rank
        self._reported_at = -math.inf

    def is_due(self, waited: float) -> bool:
        return waited >= WARNING_SECONDS and not self._memory.closed

    def note_wait(self, call: str, waited: float) -> None:
        """This rank has waited in a call for so long. Warn if all the others are stuck too."""
        now, place = clock.monotonic(), users_place(current_frames())
        self._write(
            now - waited, now + _VALID_SECONDS, call + (f", at {place[0]}" if place else "")
        )
        records = [self._read(rank) for rank in range(len(self._memory) // RECORD_BYTES)]
        if any(until < now or now - since < WARNING_SECONDS for since, until, _ in records):
            return
        waiting = [rank for rank, (_, until, _) in enumerate(records) if until < math.inf]
        is_new = max(since for since, _, _ in records) > self._reported_at
        if is_new and waiting[0] == self._rank:
            self._reported_at = now
            lines = merged_lines({rank: text for rank, (_, _, text) in enumerate(records)})
            _log.warning(
                "every rank has been waiting for %g s, so the job is probably deadlocked:\n%s",
                WARNING_SECONDS,
                "\n".join(lines),
            )

    def note_idle(self, is_idle: bool) -> None:
        """A rank that has returned from its task will not help the ranks that wait for it."""
        if not self._memory.closed:
            self._write(clock.monotonic(), math.inf if is_idle else 0, "its function has returned")

    def _write(self, since: float, until: float, text: str) -> None:
        """The times go last, so that a reader which finds them valid finds the text whole."""
        start, room = self._rank * RECORD_BYTES, RECORD_BYTES - _TIMES.size
        encoded = text.encode(errors="backslashreplace")
        if len(encoded) > room:
            encoded = (encoded[: room // 2] + b"..." + encoded[3 - room // 2 :])[:room]
        self._memory[start + _TIMES.size : start + RECORD_BYTES] = encoded.ljust(room, b"\0")
        self._memory[start : start + _TIMES.size] = _TIMES.pack(since, until)

    def _read(self, rank: int) -> tuple[float, float, str]:
        record = self._memory[rank * RECORD_BYTES : (rank + 1) * RECORD_BYTES]
        since, until = _TIMES.unpack_from(record)
        return since, until, record[_TIMES.size :].rstrip(b"\0").decode(errors="replace")
