"""Turns an object into a pickle stream and, apart from it, the elements of the arrays inside it."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import os
import pickle
import sys
import types
import typing
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import xxhash

from shm.core import is_plain
from zmqdist.serialization import classes, definitions, functions, hints
from zmqdist.serialization.definitions import KINDS, STRANGER, CachedFunction, Receiver
from zmqdist.transports.tuning import OUT_OF_BAND_FROM

Packed = tuple[bytes, list[memoryview]]
"""A stream, and views of the sender's own arrays wherever those are contiguous."""

Reducer = Callable[[Any], Any]
"""Pickles some objects specially, as `Pickler.reducer_override` does. None leaves one to us."""

_ARRAY_NAMES = frozenset(["ndarray", "recarray", "matrix", "MaskedArray", "Tensor", "Parameter"])
_METHOD_KINDS = (types.MethodType, types.BuiltinMethodType)


def pack(value: object, receiver: Receiver, reducer: Reducer | None = None) -> Packed:
    """Pickle a value. definitions.py says how the functions and classes inside it travel."""
    if is_plain(value):
        return pickle.dumps(value, 5), []
    try:
        packer = _idle_packers.pop()
    except IndexError:
        packer = Packer()
    packer.receiver, packer.reducer = receiver, reducer
    packed = packer.pack(value)
    packer.reset()
    _idle_packers.append(packer)
    return packed


def unpack(stream: bytes | memoryview, buffers: Sequence[Any] = ()) -> Any:
    """Arrays in the result use the writable `buffers` as their memory."""
    return pickle.loads(stream, buffers=buffers)


@functools.cache
def array_reducers() -> Any:
    """The module arrays.py, which needs numpy."""
    return importlib.import_module("zmqdist.serialization.arrays")


class Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Making a pickler costs more than pickling most values does, so `pack` reuses these.

    Built-in values and containers never reach the methods here, but stay in pickle's C code.
    """

    def __init__(self, out_of_band_from: int = OUT_OF_BAND_FROM) -> None:
        self.receiver = STRANGER
        self.reducer: Reducer | None = None
        self.backlog = classes.Backlog()
        self._namespaces: dict[int, dict[str, Any]] = {}
        self._written: list[bytes] = []
        buffers: list[memoryview] = []
        self._buffers = buffers

        def stays_in_stream(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            if len(raw) >= out_of_band_from:
                buffers.append(raw)
            return len(raw) < out_of_band_from

        self._file = types.SimpleNamespace(write=self._written.append)
        self._stays_in_stream = stays_in_stream
        super().__init__(self._file, 5, stays_in_stream)

    def pack(self, value: object) -> Packed:
        """All that has been packed since `reset`. If this raises, the packer is of no more use."""
        try:
            pickle.Pickler.dump(self, value)
        except RecursionError as error:
            raise pickle.PicklingError("the object is nested too deeply to pickle") from error
        return b"".join(self._written), self._buffers.copy()

    def reset(self) -> None:
        # This empties the memo. Assigning to it, or clear_memo(), frees its objects while the
        # garbage collector can still reach them, which crashes if another thread collects then.
        pickle.Pickler.__init__(self, self._file, 5, buffer_callback=self._stays_in_stream)
        self._namespaces.clear()
        self._written.clear()
        self._buffers.clear()
        self.reducer = None

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if self.reducer and (reduced := self.reducer(value)) is not None:
            return reduced
        if isinstance(value, KINDS):
            return self.reduce_definition(value)
        if kind.__name__ in _ARRAY_NAMES:
            return array_reducers().reduce(value)
        if kind.__name__ == "Connection" and kind.__module__ == "multiprocessing.connection":
            raise pickle.PicklingError("a Connection can only be passed to a launched function")
        if kind is types.CodeType:
            return functions.reduce_code(value)
        if kind is types.CellType:
            return functions.reduce_cell(value)
        if kind in _METHOD_KINDS:
            return _reduce_method_by_name(value)
        if kind is weakref.WeakKeyDictionary:  # as in a `singledispatch` function
            return kind, (), None, None, iter(list(value.items()))
        if kind.__name__ in hints.KIND_NAMES:
            return hints.reduce(value)
        if kind.__module__ == "dataclasses" and (name := dataclass_markers().get(id(value))):
            return module_attribute, ("dataclasses", name)
        return NotImplemented

    def reduce_definition(self, definition: Any) -> Any:
        if definitions.is_importable(definition):
            return NotImplemented
        receiver = self.receiver
        if receiver.has_launched_code and definitions.is_launched(definition):
            return definitions.known, (definitions.identity_of(definition), definition.__qualname__)
        if receiver.runs_same_program and (name := definitions.name_in_main(definition)):
            is_known = definitions.has_in_main(receiver, name)
            return definitions.from_main, (name, None if is_known else _loader_of(definition))
        return self.reduce_copy(definition)

    def reduce_copy(self, definition: Any) -> Any:
        kind = type(definition)
        if kind is types.FunctionType:
            return self.reduce_function(definition)
        if kind is CachedFunction:
            return functions.reduce_cached(definition)
        if kind is typing.NewType:
            return kind, (definition.__qualname__, definition.__supertype__), vars(definition)
        if not classes.is_made_at_run_time(definition):
            return super().reducer_override(definition)
        return classes.reduce_class(definition, self.version_of(definition), self.backlog)

    def reduce_function(self, function: types.FunctionType) -> Any:
        """The functions of one namespace share a new one, with the globals that they use."""
        original, names = function.__globals__, functions.names_in(function.__code__)
        namespace = self._namespaces.setdefault(id(original), functions.basics_of(original))
        values = {name: original[name] for name in names.globals if name in original}
        modules = [each for each in values.values() if type(each) is types.ModuleType]
        imports = [name for each in modules for name in functions.submodules(each, names.all)]
        values = self.backlog.sift(values, original, namespace)
        return functions.reduce_function(function, namespace, values, imports)

    def version_of(self, cls: type) -> object:
        """Only the process that has defined a class says that it has changed."""
        if not definitions.is_own(cls):
            return None
        try:
            return digest_of(_Unversioned().pack(cls))
        except Exception:  # it holds something that only this packer's reducer can send
            return os.urandom(16)


class _Unversioned(Packer):
    def version_of(self, cls: type) -> object:
        return None


_idle_packers: list[Packer] = []


def digest_of(packed: Packed) -> bytes:
    digest = xxhash.xxh3_128(packed[0])
    for buffer in packed[1]:
        digest.update(buffer)
    return digest.digest()


def module_attribute(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


@functools.cache
def dataclass_markers() -> dict[int, str]:
    """By id, the names of objects such as `MISSING`, which are compared by identity."""
    names = vars(dataclasses).items()
    return {id(value): name for name, value in names if type(value).__module__ == "dataclasses"}


def _reduce_method_by_name(method: Any) -> Any:
    """`random.uniform` is a method of its module's generator, and means the receiver's own."""
    owner, name = method.__self__, getattr(method, "__name__", "")
    if owner is None or isinstance(owner, type | types.ModuleType):
        return NotImplemented
    module = type(owner).__module__
    exported = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    is_exported = type(exported) is type(method) and exported == method
    if is_exported and module not in definitions.MAIN_MODULES:
        return module_attribute, (module, name)
    return NotImplemented


def _loader_of(definition: Any) -> Callable[[], Any] | None:
    """The receiver unpickles this copy only if it has no definition of its own."""
    try:
        stream, _ = Packer(out_of_band_from=sys.maxsize).pack(definition)
    except Exception:
        return None
    return functools.partial(pickle.loads, stream)
