"""In a rank or a pool's worker: the copies of the program's globals, which last from task to task.

sent_globals.py decides what is sent. Each copy, and each binding of a name to a copy, has a serial
number. A name is set only when its binding's number is new, so the process keeps whatever its own
tasks have assigned to it.
"""

from __future__ import annotations

import contextlib
import importlib
import io
import pickle
import sys
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from zmqdist.serialization import classes, definitions, held_code, imported
from zmqdist.serialization.modules import ModuleFinder, Modules

MAIN, MODULE, IMPORTED, PRIVATE, CLASS = range(5)

Scope = tuple[int, str]
"""Where a name lives: one of those five kinds, and which one of that kind.

MAIN is this process's own `__main__`, and MODULE a test module that it imports itself. IMPORTED is
any other module of the user's; see imported.py. PRIVATE is a dict that stands for any other
namespace. For a CLASS, the name is that of an attribute.
"""
Key = tuple[Scope, str]


Binding = tuple[Key, int, int]
"""A name, the binding's serial number, and the copy's."""


class Update(NamedTuple):
    """What a process does before a task, besides loading the deliveries that it lacks."""

    modules: Modules | None
    imports: Sequence[str]
    dropped: Sequence[int]
    bindings: Sequence[Binding]


class _Watch:
    """Finds what tasks have done to the names and to the code, quickly enough to follow each."""

    def __init__(self) -> None:
        self._names: list[tuple[Mapping[str, Any], str, list[Any], int]] | None = None
        self._census, self._counted = held_code.Census((), ()), list[int]()
        self._reassigned: list[int] = []

    def forget(self) -> None:
        """The copies or the bindings have changed."""
        self._names = None

    def look(self) -> tuple[list[int], held_code.Held]:
        if is_new := self._names is None:
            self._names = [
                (_names_in(scope), name, _tables[copy], serial)
                for (scope, name), serial, copy in _bound.values()
            ]
        reassigned = [n for names, name, table, n in self._names if names.get(name) is not table[0]]
        if is_new or reassigned != self._reassigned:
            self._reassigned = reassigned
            self._count(self._names)
        return reassigned, self._census.held()

    def _count(self, bound: list[tuple[Mapping[str, Any], str, list[Any], int]]) -> None:
        tables = {serial: t for serial, t in _tables.items() if held_code.is_code(t[0])}
        named = {
            serial: table[0]
            for names, name, table, serial in bound
            if names.get(name) is table[0] and held_code.is_code(table[0])
        }
        if (counted := [*tables, *named]) != self._counted:
            self._census = held_code.Census(tables.values(), named.values())
            self._counted = counted


_tables: dict[int, list[Any]] = {}
"""For each copy: the value, and then the objects inside it that later copies may refer to."""
_bound: dict[Key, Binding] = {}
_private: dict[str, dict[str, Any]] = {}
_own: set[Key] = set()
"""The names that a pool's initializer has set. They are never bound again."""
_finder = ModuleFinder()
_watch = _Watch()


def apply(update: Update, deliveries: Iterable[tuple[Any, Sequence[Any]]]) -> None:
    """Each delivery is a stream with its buffers."""
    imported.note_imports(are_untouched=False)
    if update.dropped:
        _drop(set(update.dropped))
    if update.modules:
        _finder.follow(update.modules)
    for name in update.imports:
        importlib.import_module(name)
    for delivery in deliveries:
        _bind(update.bindings)  # since unpickling may run code that uses them
        _load(*delivery)
    _bind(update.bindings)
    imported.note_imports(are_untouched=True)


def unpack(stream: Any, buffers: Sequence[Any]) -> Any:
    """For a task, which may refer to the objects of copies."""
    imported.note_imports(are_untouched=False)
    task = _Unpickler(io.BytesIO(stream), buffers=buffers).load()
    imported.note_imports(are_untouched=True)
    return task


@contextlib.contextmanager
def keeping_assignments() -> Iterator[None]:
    """The globals that the block assigns are this process's own from then on."""
    scopes = {(MAIN, ""), *((PRIVATE, which) for which in _private), *(key[0] for key in _bound)}
    before = {scope: _namespace_of(scope).copy() for scope in scopes if scope[0] != CLASS}
    yield
    for scope, earlier in before.items():
        for name, value in _namespace_of(scope).items():
            if name not in earlier or earlier[name] is not value:
                _own.add((scope, name))
                _bound.pop((scope, name), None)


def after_task() -> tuple[list[int], held_code.Held]:
    """The bindings whose names tasks have given other values, and the code that they have kept."""
    return _watch.look()


def namespace(scope: Scope, basics: dict[str, Any], code: types.CodeType) -> dict[str, Any]:
    """The globals of a function that has come from the program."""
    held_code.note(code, scope)
    found = _namespace_of(scope)
    found.update(basics)
    return found


def value_of(key: Key) -> Any:
    try:
        return _namespace_of(key[0])[key[1]]
    except KeyError:
        raise NameError(f"name {key[1]!r} is not defined") from None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, place: tuple[int, int]) -> Any:
        return _tables[place[0]][place[1]]


def _load(stream: Any, buffers: Sequence[Any]) -> None:
    """See delivery.py."""
    _watch.forget()
    unpickler = _Unpickler(io.BytesIO(stream), buffers=buffers)
    keys, count = unpickler.load()  # its functions set these names as they are unpickled
    own = {key: value_of(key) for key in _own.intersection(keys)}
    for key in keys:
        _bound.pop(key, None)
    for _ in range(count):
        unpickler.load()
        ((_, module), name), serial, table, origin, is_pushed = unpickler.load()
        imported.adopt(module, name, table, origin, is_pushed)
        _tables[serial] = table
    unpickler.load()
    for (scope, name), value in own.items():
        _namespace_of(scope)[name] = value
    tables, identities = unpickler.load()
    _tables.update(tables)
    for identity, definition in identities:
        definitions.adopt(identity, definition)


def _bind(bindings: Sequence[Binding]) -> None:
    for binding in bindings:
        key, _, copy = binding
        if _bound.get(key) != binding and copy in _tables and key not in _own:
            _watch.forget()
            (kind, which), name = key
            if kind != CLASS:
                _namespace_of(key[0])[name] = _tables[copy][0]
            elif (cls := definitions.with_identity(which)) is not None:
                classes.set_attribute(cls, name, _tables[copy][0])
            else:  # a later delivery brings the class
                continue
            _bound[key] = binding


def _drop(serials: set[int]) -> None:
    _watch.forget()
    for serial in serials:
        _tables.pop(serial, None)
    for key in [
        key for key, serial, copy in _bound.values() if not serials.isdisjoint((serial, copy))
    ]:
        (kind, which), name = key
        del _bound[key]
        if kind == CLASS:
            with contextlib.suppress(AttributeError):
                cls = definitions.with_identity(which)
                if any(table[0] is cls for table in _tables.values()):  # else instances keep it all
                    delattr(cls, name)
        elif kind not in (MODULE, IMPORTED):  # whose own functions may need the name
            _namespace_of((kind, which)).pop(name, None)


def _names_in(scope: Scope) -> Mapping[str, Any]:
    if scope[0] != CLASS:
        return _namespace_of(scope)
    names: Mapping[str, Any] = getattr(definitions.with_identity(scope[1]), "__dict__", {})
    return names


def _namespace_of(scope: Scope) -> dict[str, Any]:
    kind, which = scope
    if kind == PRIVATE:
        return _private.setdefault(which, {})
    return vars(sys.modules["__main__"] if kind == MAIN else importlib.import_module(which))
