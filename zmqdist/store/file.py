"""A store in a file: a log of requests that every user replays into a table of its own."""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import operator
import os
import stat
import struct
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from shm.claim import remove
from shm.core import sleep_on, wake
from shm.reentry import Section
from zmqdist.base import clock
from zmqdist.errors import DistStoreError
from zmqdist.host.lifetime import Closer, Stage
from zmqdist.store.base import Store
from zmqdist.store.protocol import (
    Request,
    StoreTimeoutError,
    decode_request,
    encode_request,
    nested_call,
)
from zmqdist.store.table import WRITES, Blocked, Table

_MAGIC = b"zmqdist1"
_HEADER = struct.Struct("<8sQII")
_LENGTH = struct.Struct("<I")
_MUTEX, _PRESENCE = 0, 1  # lock offsets: one held during a request, and one shared by every user
_LONGEST_SLEEP = 0.25  # wake-ups do not cross hosts, and the sleep must let Ctrl-C through
_LEAST_LOCK_SECONDS = 1.0  # a healthy user may hold the lock for longer than a very short timeout
_LONGEST_PAUSE = 0.005
T = TypeVar("T")


class FileStore(Store):
    """A store in a file, which needs no server. Its last user removes the file.

    What a killed job left in the file is discarded.

    Args:
        file_name: A path that is missing or empty at first, and the same for every user.
        world_size: If given, the file stays until this many users have come and gone.

    Raises:
        DistStoreError: The file cannot be opened, or holds something else.
    """

    def __init__(self, file_name: str | os.PathLike[str], world_size: int = -1) -> None:
        self.path = os.fspath(file_name)
        path = os.path.abspath(os.path.expanduser(self.path))
        self._handle = _Handle(_Log(path, operator.index(world_size), self._seconds))

    @classmethod
    def _with_timeout(cls, path: str, seconds: float) -> FileStore:
        """The timeout covers opening it too."""
        store = cls.__new__(cls)
        store._seconds = seconds
        cls.__init__(store, path)
        return store

    def close(self) -> None:
        """Stop using the file, and remove it if this was its last user."""
        if not self._is_clone:
            self._handle.close()

    def _execute(self, request: Request) -> Any:
        deadline = clock.monotonic() + request.timeout
        log = self._handle.log(request.timeout)
        while True:
            result, end = log.apply(request, deadline - clock.monotonic())
            if not isinstance(result, Blocked):
                return result
            left = deadline - clock.monotonic()
            if left <= 0:
                raise result.timed_out(request.timeout)
            log.sleep_past(end, min(left, _LONGEST_SLEEP))


class _Handle:
    """What a store and its clones share. A forked child opens the file anew, for its own locks."""

    def __init__(self, log: _Log) -> None:
        self._adopt(log)

    def log(self, seconds: float) -> _Log:
        if self._pid != os.getpid():
            self._adopt(_Log(self._log.path, self._log.world_size, seconds, counted=False))
        return self._log

    def _adopt(self, log: _Log) -> None:
        self._log, self._pid = log, os.getpid()
        self.close = Closer(self, Stage.CLIENTS, log.close, log.disown)


class _Header(NamedTuple):
    magic: bytes = _MAGIC
    end: int = _HEADER.size  # moved after a record is written, so a torn one is never read
    users_ever: int = 0
    users_open: int = 0


class _Locking(Section):
    """Entered while a thread holds the lock of any store's file."""

    def __init__(self) -> None:
        self.to_close: list[_Log] = []


_locking = _Locking()


class _Log:
    def __init__(self, path: str, world_size: int, seconds: float, counted: bool = True) -> None:
        self.path, self.world_size = path, world_size
        self._counted = counted
        self._fd: int = -1
        self._threads = threading.RLock()
        self._table, self._replayed = Table(), _HEADER.size
        while not self._open(seconds):
            pass
        with open(f"/proc/self/fd/{self._fd}", "r+b") as again:  # a mapping of _fd keeps its locks
            self._end_word = memoryview(mmap.mmap(again.fileno(), _HEADER.size))[len(_MAGIC) :]

    def apply(self, request: Request, seconds: float) -> tuple[Any, int]:
        """Returns the request's result, and the length of the log after it."""

        def action() -> tuple[Any, int]:
            header = self._header()
            table, replayed = self._table, self._replayed
            # If anything interrupts this, the table may be ahead of the file, and is built anew.
            self._table, self._replayed = Table(), _HEADER.size
            self._replay(table, replayed, header.end)
            if request.op == "arrive":
                for departure in table.barrier(request.keys[0]).departures_before(request):
                    table.apply(departure)
                    header = header._replace(end=self._append(departure, header))
            try:
                result = table.apply(request)
            except DistStoreError:
                self._table, self._replayed = table, header.end
                raise
            writes = request.op in WRITES and not isinstance(result, Blocked)
            end = self._append(request, header) if writes else header.end
            self._table, self._replayed = table, end
            return result, end

        return self._locked(action, seconds)

    def sleep_past(self, end: int, seconds: float) -> None:
        sleep_on(self._end_word, end % 2**32, seconds)

    def close(self) -> None:
        if _locking.is_entered():  # called by the garbage collector, so locking would deadlock
            _locking.to_close.append(self)
            return
        with contextlib.suppress(DistStoreError):
            self._locked(self._leave, 0)
        with self._threads:
            self.disown()

    def disown(self) -> None:
        """A forked child must not keep the locks of a parent that is killed."""
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)

    def _open(self, seconds: float) -> bool:
        """Returns False if the last user removed the file while this one was opening it."""
        try:
            self._fd = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise DistStoreError(f"cannot open the store {self.path}: {error.strerror}") from None
        joined = False
        try:
            self._require_locks()
            joined = self._locked(self._join, seconds)
        finally:
            if not joined:
                os.close(self._fd)
        return joined

    def _require_locks(self) -> None:
        try:
            self._is_alone()
        except OSError as error:
            raise DistStoreError(
                f"cannot lock the store {self.path}: {error.strerror}. A FileStore needs open file "
                "description locks, which older versions of gVisor and some file systems lack; "
                "use a TCPStore or a ZmqStore"
            ) from None

    def _join(self) -> bool:
        status = os.fstat(self._fd)
        if not status.st_nlink:
            return False
        header = self._header() if status.st_size or not stat.S_ISREG(status.st_mode) else _Header()
        cut_short = header.end > status.st_size
        if (header.users_open or cut_short) and self._is_alone():  # its users were killed
            header = _Header()
        self._write_header(
            _Header(_MAGIC, header.end, *(count + self._counted for count in header[2:]))
        )
        self._lock(fcntl.F_RDLCK, _PRESENCE)
        return True

    def _leave(self) -> None:
        header = self._header()
        self._write_header(header._replace(users_open=header.users_open - self._counted))
        last = self._is_alone() and header.users_ever >= self.world_size
        if last and os.fstat(self._fd).st_nlink:
            remove(self.path)
        self._lock(fcntl.F_UNLCK, _PRESENCE)

    def _replay(self, table: Table, start: int, end: int) -> None:
        while start < end:
            (length,) = _LENGTH.unpack(os.pread(self._fd, _LENGTH.size, start))
            table.apply(
                decode_request(memoryview(os.pread(self._fd, length, start + _LENGTH.size)))
            )
            start += _LENGTH.size + length

    def _append(self, request: Request, header: _Header) -> int:
        """Returns where the log ends now."""
        record = encode_request(request)
        unwritten, end = memoryview(_LENGTH.pack(len(record)) + record), header.end
        while unwritten:
            written = os.pwrite(self._fd, unwritten, end)
            unwritten, end = unwritten[written:], end + written
        self._write_header(header._replace(end=end))
        wake(self._end_word)
        return end

    def _header(self) -> _Header:
        data = os.pread(self._fd, _HEADER.size, 0)
        if len(data) < _HEADER.size or not data.startswith(_MAGIC):
            raise DistStoreError(
                f"{self.path} is not a zmqdist store; "
                f"remove it if it is stale, or name another file"
            )
        return _Header(*_HEADER.unpack(data))

    def _write_header(self, header: _Header) -> None:
        os.pwrite(self._fd, _HEADER.pack(*header), 0)

    def _locked(self, action: Callable[[], T], seconds: float) -> T:
        """Call `action` with the file locked. The kernel's own wait for a lock has no timeout."""
        start = clock.monotonic()
        while True:
            with contextlib.suppress(BlockingIOError):
                return self._try_locked(action)
            waited = clock.monotonic() - start
            if waited >= max(seconds, _LEAST_LOCK_SECONDS):
                raise StoreTimeoutError(
                    f"timeout after {waited:.2g} s: another process holds the lock on the store "
                    f"{self.path}, and may have been stopped"
                )
            time.sleep(min(waited, _LONGEST_PAUSE))

    def _try_locked(self, action: Callable[[], T]) -> T:
        unlock = _lock_request(fcntl.F_UNLCK, _MUTEX)
        if _locking.is_entered():
            raise nested_call()
        try:
            with self._threads, _locking.entered():
                if self._fd < 0:
                    raise DistStoreError(f"the store {self.path} is closed")
                try:
                    self._lock(fcntl.F_WRLCK, _MUTEX)
                    return action()
                finally:  # with no Python call before it, at which a signal handler could raise
                    fcntl.fcntl(self._fd, fcntl.F_OFD_SETLK, unlock)
        except BlockingIOError:
            raise
        except OSError as error:
            raise DistStoreError(f"cannot use the store {self.path}: {error}") from None
        finally:
            while _locking.to_close:
                _locking.to_close.pop().close()

    def _is_alone(self) -> bool:
        return self._lock(fcntl.F_WRLCK, _PRESENCE, fcntl.F_OFD_GETLK) == fcntl.F_UNLCK

    def _lock(self, kind: int, byte: int, command: int = fcntl.F_OFD_SETLK) -> int:
        """These locks belong to the open file, so two stores in one process exclude each other."""
        answer = fcntl.fcntl(self._fd, command, _lock_request(kind, byte))
        return int(struct.unpack_from("h", answer)[0])


def _lock_request(kind: int, byte: int) -> bytes:
    return struct.pack("hhqqi4x", kind, os.SEEK_SET, byte, 1, 0)
