"""One Chrome trace that all ranks of a job write to.

Each rank adds its events in batches, under a lock, and each time writes the closing summary anew.
So the file is complete JSON at any moment, and a crash loses only the last moments of one rank.
A call never waits for that lock: if another rank has it, the events are kept for later.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import json
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from shm.reentry import is_held
from zmqdist.base import clock
from zmqdist.host.lifetime import Closer, Stage
from zmqdist.host.threads import Daemon
from zmqdist.host.variables import trace_variable

_OPENING = (
    b'{"zmqdist": 1, "displayTimeUnit": "ns", "traceEvents": [\n{"ph": "M", "name": "zmqdist"}'
)
_CLOSING = b'\n], "summary": '
_LONGEST_SUMMARY = 2**16
_BATCH = 1000
_MOST_KEPT = 100 * _BATCH  # later events are dropped while the file stays locked
_FLUSH_SECONDS = 0.25
_LOCK_SECONDS = 1.0  # for opening and closing


def current() -> Trace | None:
    """This process's trace, if ZMQDIST_TRACE asks for one."""
    path = trace_variable()
    return _opened(path, os.getpid()) if path else None


@functools.cache
def _opened(path: str, pid: int) -> Trace:
    return Trace(path)


class Trace:
    def __init__(self, path: str) -> None:
        """The first process to open the file starts it afresh, and the others join in."""
        self.path = path
        try:
            self._fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            locked = self._lock_file(_LOCK_SECONDS)  # if not, whoever has the lock starts the file
            start = os.pread(self._fd, len(_OPENING), 0)
        except OSError as error:
            raise ValueError(f"cannot write the trace {path}: {error.strerror}") from None
        if start not in (b"", _OPENING):
            os.close(self._fd)
            raise ValueError(f"{path} exists and is not a zmqdist trace, so it is left alone")
        if (self._is_first() or not start) and locked:
            os.ftruncate(self._fd, 0)
            os.pwrite(self._fd, _OPENING + _ending({}), 0)
        fcntl.lockf(self._fd, fcntl.LOCK_UN)

        self._lock = threading.RLock()
        self._events: list[dict[str, Any]] = []
        self._waits: Counter[str] = Counter()
        self._named: set[int] = set()
        self._closer = Closer(self, Stage.SERVERS, lambda: self.flush(_LOCK_SECONDS))
        Daemon("zmqdist-trace", self._flush_often).start()

    def record(
        self,
        rank: int,
        name: str,
        start_ns: int,
        details: Mapping[str, object],
        waits: Mapping[int, float],
        error: BaseException | None = None,
        *,
        end_ns: int | None = None,
        overlaps: bool = False,
    ) -> None:
        """Record an operation that ended at `end_ns`, or just now.

        `waits` are seconds, by the global rank waited for.
        One that `overlaps` others of its thread gets its own track, and its waits are not summed.
        """
        arguments = {
            **details,
            "waited_us": {f"rank {r}": round(s * 1e6, 1) for r, s in waits.items()},
        }
        if error is not None:
            arguments["error"] = f"{type(error).__name__}: {error}"[:1000]
        start, end = start_ns / 1e3, (end_ns or clock.monotonic_ns()) / 1e3
        event = {"name": name, "pid": rank, "tid": threading.get_native_id(), "ts": start}
        with self._lock:
            if len(self._events) >= _MOST_KEPT:
                return
            if rank not in self._named:
                self._named.add(rank)
                label = {"name": f"rank {rank}"}
                self._events.append({"ph": "M", "name": "process_name", "pid": rank, "args": label})
            if overlaps:
                event |= {"cat": "async", "id": f"{rank}.{start_ns}"}
                self._events += [
                    event | {"ph": "b", "args": arguments},
                    event | {"ph": "e", "ts": end},
                ]
            else:
                self._events.append(event | {"ph": "X", "dur": end - start, "args": arguments})
                self._waits.update({str(r): seconds for r, seconds in waits.items()})
        if error is not None or len(self._events) >= _BATCH:
            self.flush()

    def begin(
        self, rank: int, name: str, details: Mapping[str, object], peer: int
    ) -> Callable[[BaseException | None], None]:
        """For an operation that only waits for `peer`. Call the result when it ends."""
        start = clock.monotonic_ns()

        def end(error: BaseException | None) -> None:
            waits = {peer: (clock.monotonic_ns() - start) / 1e9}
            self.record(rank, name, start, details, waits, error, overlaps=True)

        return end

    def flush(self, seconds: float = 0) -> None:
        """Write the events, unless the file stays locked for that long."""
        if self.is_in_use():
            return
        with self._lock, contextlib.suppress(OSError, ValueError):  # no reason to fail the job
            try:
                if self._events and self._lock_file(seconds):
                    self._write()
            finally:
                fcntl.lockf(self._fd, fcntl.LOCK_UN)

    def is_in_use(self) -> bool:
        """Whether this thread holds the lock, as when a finalizer has interrupted it."""
        return is_held(self._lock)

    def summary_text(self) -> str:
        """The summary so far, in a sentence."""
        return str(self._summary()[1]["text"])

    def _lock_file(self, seconds: float) -> bool:
        deadline = clock.monotonic() + seconds
        while True:
            with contextlib.suppress(BlockingIOError, PermissionError):
                fcntl.lockf(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            if clock.monotonic() >= deadline:
                return False
            time.sleep(0.001)

    def _write(self) -> None:
        events, waits, self._events, self._waits = self._events, self._waits, [], Counter()
        offset, summary = self._summary()
        waits.update(summary["seconds_waited_for"])
        data = "".join(f",\n{json.dumps(event)}" for event in events).encode() + _ending(waits)
        os.posix_fallocate(self._fd, offset, len(data))  # on a full disk, change nothing
        os.pwrite(self._fd, data, offset)
        os.ftruncate(self._fd, offset + len(data))

    def _is_first(self) -> bool:
        """Whether no other process has the trace open. Each user holds a shared `flock`."""
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        finally:
            with contextlib.suppress(BlockingIOError):  # a rank was stopped just here
                fcntl.flock(self._fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return True

    def _summary(self) -> tuple[int, dict[str, Any]]:
        start = max(0, os.fstat(self._fd).st_size - _LONGEST_SUMMARY)
        tail = os.pread(self._fd, _LONGEST_SUMMARY, start)
        at = tail.rindex(_CLOSING)
        return start + at, json.JSONDecoder().raw_decode(tail[at + len(_CLOSING) :].decode())[0]

    def _flush_often(self) -> None:
        while True:
            time.sleep(_FLUSH_SECONDS)
            self.flush()


def _ending(waits: Mapping[str, float]) -> bytes:
    worst = max(waits, key=lambda rank: waits[rank], default=None)
    text = "no rank waited for another"
    if worst is not None:
        text = (
            f"the straggler is rank {worst}: the others waited {waits[worst]:.3f} s for it in all"
        )
    summary = {"straggler": worst and int(worst), "seconds_waited_for": waits, "text": text}
    return _CLOSING + json.dumps(summary).encode() + b"}\n"
