"""The picklers for a process that keeps the program's globals.

A function travels without its globals, and a class without its attributes' later values. The
picklers only note that those are needed, and sent_globals.py sends the ones that the process lacks.
"""

from __future__ import annotations

import enum
import functools
import importlib
import os
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from zmqdist.serialization import (
    caches,
    classes,
    definitions,
    functions,
    holders,
    kept_globals,
    modules,
)
from zmqdist.serialization.definitions import KINDS, MAIN_MODULES
from zmqdist.serialization.kept_globals import CLASS, IMPORTED, MAIN, MODULE, PRIVATE, Key, Scope
from zmqdist.serialization.pickling import Packer, digest_of
from zmqdist.transports.tuning import SHARE_ARGUMENT_FROM

ByReference = Callable[[Any], Callable[[], Any] | None]
"""For an object that the processes share rather than copy, gives the function that reduces it."""

Place = tuple[int, int]
"""A copy's serial number, and an index in its table; see kept_globals.py."""

_HOLDS_ARRAYS = frozenset(["ndarray", "memmap", "Tensor", "Parameter", "UntypedStorage", "Buffer"])


class Scopes:
    """The program's namespaces and classes, and what each is called in the other process."""

    def __init__(self) -> None:
        self.main = _main_namespace()
        self.names: dict[Scope, Mapping[str, Any]] = {(MAIN, ""): self.main}
        self._by_id: dict[int, Scope] = {id(self.main): (MAIN, "")}

    def of_namespace(self, namespace: dict[str, Any]) -> Scope:
        if not (scope := self._by_id.get(id(namespace))):
            name = namespace.get("__name__", "")
            if _is_running_test(namespace):
                scope = MODULE, name
            elif modules.is_users(namespace) and not definitions.is_sent_by_value(name):
                scope = IMPORTED, name
            else:
                scope = PRIVATE, str(len(self._by_id))
            self._by_id[id(namespace)], self.names[scope] = scope, namespace
        return scope

    def of_test_module(self, name: str) -> Scope | None:
        namespace = getattr(sys.modules.get(name), "__dict__", None)
        if namespace is None or not (id(namespace) in self._by_id or _is_running_test(namespace)):
            return None
        scope = self.of_namespace(namespace)
        return scope if scope[0] == MODULE else None

    def values(self) -> Iterator[Any]:
        """The globals of all of them, and what is near the top of those."""
        for namespace in list(self.names.values()):
            for value in list(namespace.values()):
                yield from (value, *holders.parts_of(value))

    def key_of(self, definition: Any) -> Key | None:
        """The global that a `def` or `class` statement at the top of the program has made."""
        name = getattr(definition, "__qualname__", "")
        if definition.__module__ in MAIN_MODULES and self.main.get(name) is definition:
            return (MAIN, ""), name
        return None


def _main_namespace() -> dict[str, Any]:
    """A profiler or a debugger runs the script in a dict of its own, and is `__main__` itself."""
    frame: types.FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") not in MAIN_MODULES:
        frame = frame.f_back
    return frame.f_globals if frame else vars(sys.modules["__main__"])


def _is_running_test(namespace: dict[str, Any]) -> bool:
    """Under pytest the program is the test's module, although that can be imported."""
    test = os.environ.get("PYTEST_CURRENT_TEST", "").partition("::")[0]
    is_module = (
        getattr(sys.modules.get(namespace.get("__name__", "")), "__dict__", None) is namespace
    )
    return bool(test) and is_module and str(namespace.get("__file__")).endswith(f"/{test}")


class Needs:
    """What a pickle relies on, and does not hold."""

    def __init__(self) -> None:
        self.functions: dict[tuple[Scope, functions.Names], None] = {}
        self.keys: dict[Key, None] = {}
        self.classes: dict[type, None] = {}
        self.modules: set[str] = set()
        self.has_locks = False

    def add(self, other: Needs) -> None:
        self.functions |= other.functions
        self.keys |= other.keys
        self.classes |= other.classes
        self.modules |= other.modules

    def as_key(self) -> object:
        return *self.functions, *self.keys, *self.classes, frozenset(self.modules)


class Use(NamedTuple):
    """In a task, this uses a global as a function would. It is unpickled as the key."""

    key: Key


def class_scope(cls: type) -> Scope:
    return CLASS, definitions.identity_of(cls)


def attribute_names(cls: type) -> list[str]:
    """A class's methods, and its data except for what Python and metaclasses keep there."""
    is_enum = isinstance(cls, enum.EnumMeta)
    return [
        name
        for name, value in classes.attributes_of(cls).items()
        if _functions_in(value) or not (is_enum or name[:1] == name[-1:] == "_")
    ]


def _functions_in(attribute: Any) -> list[Any]:
    if isinstance(attribute, property):
        return [attribute.fget, attribute.fset, attribute.fdel]
    if isinstance(attribute, classmethod | staticmethod):
        return [attribute.__func__]
    return [attribute] if isinstance(attribute, types.FunctionType) else []


class TaskPacker(Packer):
    """Pickles a task. Classes, and functions that are globals, are only referred to."""

    def __init__(
        self, scopes: Scopes, by_reference: ByReference, out_of_band_from: int = SHARE_ARGUMENT_FROM
    ) -> None:
        super().__init__(out_of_band_from)
        self.needs = Needs()
        self._scopes, self._by_reference = scopes, by_reference

    def reset(self) -> None:
        super().reset()
        self.needs = Needs()

    def objects(self) -> dict[int, Any]:
        """By id, every object that has been pickled, except for the smallest built-in ones."""
        return {key: entry[1] for key, entry in self.memo.copy().items()}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, KINDS):
            return self.reduce_definition(value)
        if reduce := self._by_reference(value):
            return self.reduce_shared(value, reduce)
        if (kind := type(value)) is Use:
            self.needs.keys[value.key] = None
            return tuple, (value.key,)
        if kind.__name__ in _HOLDS_ARRAYS and (reduced := self.reduce_memory(value)):
            return reduced
        if isinstance(value, types.ModuleType):
            self.needs.modules.add(value.__name__)
        elif "Generator" in kind.__name__ or "Random" in kind.__name__:
            return _reduce_if_modules_generator(value)
        return super().reducer_override(value)

    def reduce_shared(self, value: Any, reduce: Callable[[], Any]) -> Any:
        return reduce()

    def reduce_memory(self, value: Any) -> Any:
        return _views().reduce_if_mapped(value)

    def reduce_definition(self, definition: Any) -> Any:
        if definitions.is_importable(definition):
            self._note_importable(definition)
            return NotImplemented
        if key := self._scopes.key_of(definition):
            self.needs.keys[key] = None
        if isinstance(definition, type) and is_copied(definition):
            return self.reduce_class(definition)
        return self.reduce_global_function(definition) if key else self.reduce_copy(definition)

    def reduce_class(self, cls: type) -> Any:
        self.needs.classes[cls] = None
        return _known(cls)

    def reduce_global_function(self, function: Any) -> Any:
        return _known(function)

    def reduce_function(self, function: types.FunctionType) -> Any:
        scope = self._scopes.of_namespace(function.__globals__)
        names = functions.names_in(function.__code__)
        self.needs.functions[scope, names] = None
        if scope[0] == IMPORTED:
            self.needs.modules.add(scope[1])
        namespace = _Namespace(scope, functions.basics_of(function.__globals__), function.__code__)
        values = self.backlog.sift(self.globals_for(scope, names), function.__globals__, namespace)
        return functions.reduce_function(function, namespace, values, [])

    def globals_for(self, scope: Scope, names: functions.Names) -> dict[str, Any]:
        return {}

    def _note_importable(self, definition: Any) -> None:
        module = definition.__module__
        self.needs.modules.add(module)
        if not (scope := self._scopes.of_test_module(module)):
            return
        members = vars(definition).values() if isinstance(definition, type) else [definition]
        for member in members:
            for function in _functions_in(getattr(member, "__wrapped__", member)):
                if getattr(function, "__globals__", None) is self._scopes.names[scope]:
                    self.needs.functions[scope, functions.names_in(function.__code__)] = None


@functools.cache
def _views() -> Any:
    """The module views.py, which needs numpy."""
    return importlib.import_module("zmqdist.serialization.views")


def is_copied(cls: type) -> bool:
    return classes.is_made_at_run_time(cls) and cls.__module__ != "builtins"


def _known(definition: Any) -> Any:
    return definitions.known, (definitions.identity_of(definition), definition.__qualname__)


class _Namespace(NamedTuple):
    scope: Scope
    basics: dict[str, Any]
    code: types.CodeType

    def __reduce__(self) -> Any:
        return kept_globals.namespace, tuple(self)


def _reduce_if_modules_generator(value: Any) -> Any:
    """scipy's distributions, for one, hold numpy's. With a copy, all ranks would draw the same."""
    for module in ("random", "numpy.random", "torch"):
        if module in sys.modules and value is generator_of(module):
            return generator_of, (module,)
    return NotImplemented


def generator_of(module: str) -> Any:
    imported = __import__(module, fromlist=["random"])
    return imported.default_generator if module == "torch" else imported.random.__self__


class _GlobalsPacker(TaskPacker):
    """Pickles the values of globals. Arrays that share memory here do so there too."""

    def __init__(self, scopes: Scopes, by_reference: ByReference) -> None:
        super().__init__(scopes, by_reference)
        self._unshared: set[int] = set()

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        is_table = kind.__name__ in ("DataFrame", "Series") and kind.__module__.startswith("pandas")
        if is_table and id(value) not in self._unshared and not _views().is_in_region(value):
            # Such tables share memory until one is written to, which their copies would not know.
            self._unshared.add(id(unshared := value.copy()))
            return _first, ([unshared],)
        return super().reducer_override(value)

    def reduce_memory(self, value: Any) -> Any:
        return super().reduce_memory(value) or _views().reduce_as_view(value, self._scopes.values)

    def reduce_global_function(self, function: Any) -> Any:
        return self.reduce_copy(function)


def _first(values: list[Any]) -> Any:
    return values[0]


class Fingerprint(NamedTuple):
    digest: bytes
    objects: dict[int, Any]
    needs: Needs


class Scanner(_GlobalsPacker):
    """Takes a value's fingerprint, by pickling it as it would be sent."""

    def scan(self, value: object) -> Fingerprint:
        return Fingerprint(digest_of(self.pack(value)), self.objects(), self.needs)

    def scan_class(self, cls: type) -> Needs:
        self.pack(classes.reduce_class(cls, None, self.backlog))
        return self.needs

    def reducer_override(self, value: Any) -> Any:
        """Code counts by its identity, since marshal's output varies."""
        return _by_id(value) if type(value) is types.CodeType else super().reducer_override(value)

    def reduce_copy(self, definition: Any) -> Any:
        reduced = super().reduce_copy(definition)
        if type(definition) is definitions.CachedFunction:
            reduced[2]["times cleared"] = caches.times_cleared(definition)
        return reduced

    def reduce_shared(self, value: Any, reduce: Callable[[], Any]) -> Any:
        self.needs.has_locks |= type(value).__module__ == "_thread"
        return _by_id(value)


def _by_id(value: object) -> Any:
    return int, (id(value),)


class DeliveryPacker(_GlobalsPacker):
    """Pickles the classes and the values that the other process lacks.

    A function takes along those of its globals that are among `values`, since unpickling the rest
    of the delivery may call it.
    """

    classes: Mapping[type, int]
    """The new ones, each with a number that serves as its version."""
    values: Mapping[Key, Any]

    def reduce_class(self, cls: type) -> Any:
        return self.reduce_copy(cls) if cls in self.classes else super().reduce_class(cls)

    def version_of(self, cls: type) -> object:
        return self.classes.get(cls)

    def globals_for(self, scope: Scope, names: functions.Names) -> dict[str, Any]:
        values = self.values
        return {name: values[scope, name] for name in names.globals if (scope, name) in values}


class _Referring:
    """Refers to the objects that the other process has, instead of pickling them again."""

    places: Mapping[int, Place]

    def persistent_id(self, value: object) -> Place | None:
        return self.places.get(id(value))


class ReferringTaskPacker(_Referring, TaskPacker):
    pass


class ReferringDeliveryPacker(_Referring, DeliveryPacker):
    pass
