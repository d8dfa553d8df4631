"""Turns an object into a pickle stream and, apart from it, the elements of the arrays inside it."""

import pickle
import types
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import numpy as np

from shm._core import is_plain
from zmqdist.serialization.arrays import is_plain_tensor, reduce_array, reduce_tensor
from zmqdist.serialization.closures import NAMED_KINDS, ClosurePickler, find
from zmqdist.transports.tuning import OUT_OF_BAND_FROM

Packed = tuple[bytes, list[memoryview]]
"""A stream, and views of the sender's own arrays wherever those are contiguous."""

Reducer = Callable[[Any], Any]
"""Pickles some objects specially, as `Pickler.reducer_override` does. None leaves one to us."""


def pack(value: object, same_program: bool, reducer: Reducer | None = None) -> Packed:
    """Pickle a value.

    With `same_program`, what `__main__` defines travels by name, as with plain pickle, and the
    receiver uses its own classes and globals. Anything else that has no importable name, such as a
    closure, travels by value.
    """
    if is_plain(value):
        return pickle.dumps(value, 5), []
    try:
        packer = _idle_packers.pop()
    except IndexError:
        packer = Packer()
    packed = packer.pack(value, same_program, reducer)
    _idle_packers.append(packer)
    return packed


def unpack(stream: bytes | memoryview, buffers: Sequence[Any] = ()) -> Any:
    """Arrays in the result use the writable `buffers` as their memory."""
    return pickle.loads(stream, buffers=buffers)


class Packer(ClosurePickler):
    """Making a pickler costs more than pickling most values does, so `pack` reuses these."""

    def __init__(self) -> None:
        self._same_program = False
        self._reducer: Reducer | None = None
        self._written: list[bytes] = []
        buffers: list[memoryview] = []
        self._buffers = buffers

        def stays_in_stream(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            if len(raw) >= OUT_OF_BAND_FROM:
                buffers.append(raw)
            return len(raw) < OUT_OF_BAND_FROM

        self._file = types.SimpleNamespace(write=self._written.append)
        self._stays_in_stream = stays_in_stream
        super().__init__(self._file, 5, stays_in_stream)

    def pack(self, value: object, same_program: bool, reducer: Reducer | None = None) -> Packed:
        """If this raises, the packer holds a part of the value, and must not be used again."""
        self._same_program, self._reducer = same_program, reducer
        try:
            pickle.Pickler.dump(self, value)
        except RecursionError as error:
            raise pickle.PicklingError("the object is nested too deeply to pickle") from error
        packed = b"".join(self._written), self._buffers.copy()
        # This empties the memo. Assigning to it, or clear_memo(), frees its objects while the
        # garbage collector can still reach them, which crashes if another thread collects then.
        pickle.Pickler.__init__(self, self._file, 5, buffer_callback=self._stays_in_stream)
        self.globals_ref.clear()
        self._written.clear()
        self._buffers.clear()
        self._reducer = None
        return packed

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and not value.dtype.hasobject:
            return reduce_array(value)
        if self._reducer and (reduced := self._reducer(value)) is not None:
            return reduced
        if isinstance(value, NAMED_KINDS):
            if _has_name(value, self._same_program):
                return NotImplemented
        elif is_plain_tensor(value):
            return reduce_tensor(value)
        return super().reducer_override(value)


_idle_packers: list[Packer] = []


def _has_name(value: Any, same_program: bool) -> bool:
    """A quick test for the usual cases. If it says no, cloudpickle makes its own, slower one."""
    module = value.__module__
    if module == "__main__":
        if not same_program:
            return False
    elif cloudpickle.list_registry_pickle_by_value():
        return False
    return find(module, getattr(value, "__qualname__", "")) is value
