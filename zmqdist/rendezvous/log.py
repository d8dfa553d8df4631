"""A log on a store, which every rank appends to and reads in the same order.

The whole log is one value, so a rank reads any number of entries in one request. A rank does not
wait for each new entry, but for a signal that a step is complete. A step therefore takes each rank
a few requests, however many ranks there are.
"""

import contextlib
import struct

from zmqdist.store.base import Store
from zmqdist.store.protocol import StoreTimeoutError

_LENGTH = struct.Struct("<I")


class Log:
    def __init__(self, store: Store, name: str) -> None:
        self._store, self._name = store, name
        self._read_bytes = 0

    def exists(self) -> bool:
        return self._store.check([f"{self._name}/log"])

    def append(self, entry: bytes) -> None:
        self._store.append(f"{self._name}/log", _LENGTH.pack(len(entry)) + entry)

    def read(self) -> list[bytes]:
        """The entries that this rank has not read yet. It must have appended one."""
        data, entries = self._store.get(f"{self._name}/log"), []
        while self._read_bytes < len(data):
            start = self._read_bytes + _LENGTH.size
            self._read_bytes = start + _LENGTH.unpack_from(data, self._read_bytes)[0]
            entries.append(data[start : self._read_bytes])
        return entries

    def signal(self, step: int) -> None:
        self._store.set(f"{self._name}/step {step}", b"")

    def await_signal(self, step: int, seconds: float) -> None:
        """Wait up to `seconds` for this step's signal. A timeout does not raise."""
        with contextlib.suppress(StoreTimeoutError):
            self._store.wait([f"{self._name}/step {step}"], seconds)
