"""In a rank: finds the program's code that tasks have kept, as in a generator or an instance.

A later task may reach that code without naming it, so its globals must be kept up to date. Code
that nothing refers to but the copies themselves costs a run nothing.

A walk through all of a rank's objects would take too long. So this counts the references that the
copies account for, and takes any further one for a task's. A reference that it does not know of
only makes the program check more than it must.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import itertools
import operator
import sys
import types
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from zmqdist.serialization import classes, definitions, functions
from zmqdist.serialization.definitions import CachedFunction

_WRAPPERS = (property, classmethod, staticmethod, functools.cached_property, CachedFunction)
_LINKS = (tuple, types.CellType, types.CodeType, *classes.LAYOUT_DESCRIPTORS)
_WHILE_COUNTING = next(map(sys.getrefcount, [object()]))

_received: dict[tuple[int, Any], weakref.ref[types.CodeType]] = {}
"""The program's code objects that are alive, by id and by the scope of their globals."""


class Held(NamedTuple):
    keys: list[Any]
    """The globals that the code mentions."""
    classes: list[str]
    """Identities."""


def note(code: types.CodeType, scope: object) -> None:
    key, received = (id(code), scope), _received
    received[key] = weakref.ref(code, lambda _: received.pop(key, None))
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            note(constant, scope)


def is_code(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, type):
        return not definitions.is_own(value)
    return kind is types.FunctionType or kind in _WRAPPERS


class Census:
    """Of the copies of functions and classes. It is good until those, or their names, change.

    `tables` are those of the copies, and `named` has the value of each name that is bound to one.
    """

    def __init__(self, tables: Collection[list[Any]], named: Iterable[Any]) -> None:
        found = _reachable((table[0] for table in tables), _parts_of)
        references = itertools.chain(named, *map(_references_from, tables))
        counts = collections.Counter(map(id, itertools.chain(references, *map(_parts_of, found))))
        self._ids = set(map(id, found))
        self._nodes = [each for each in found if type(each) is not tuple]
        self._expected = [counts[id(each)] + _WHILE_COUNTING for each in self._nodes]
        self._held, self._signs = Held([], []), (list[bool](), list[int]())
        self._references: list[Any] = []

    def held(self) -> Held:
        is_held = list(map(operator.gt, map(sys.getrefcount, self._nodes), self._expected))
        received = _received.copy()
        strays = [key for key in received if key[0] not in self._ids]
        # A new code object may have the id of an old one, but not its weak reference.
        references = [received[key] for key in strays]
        if (signs := (is_held, list(map(id, references)))) != self._signs:
            nodes = _reachable(itertools.compress(self._nodes, is_held), _parts_and_methods_of)
            ids = {*map(id, nodes), *(key[0] for key in strays)}
            keys = {
                (scope, name): None
                for (identity, scope), reference in received.items()
                if identity in ids and (code := reference())
                for name in functions.names_in(code).globals
            }
            held = [definitions.identity_of(each) for each in nodes if isinstance(each, type)]
            self._held, self._signs, self._references = Held(list(keys), held), signs, references
        return self._held


def _references_from(table: list[Any]) -> list[Any]:
    if type(table[0]) is not functools.cached_property:
        return table
    return table + [
        state.get("func") for state in table if type(state) is dict
    ]  # as it was pickled


def _reachable(roots: Iterable[Any], parts_of: Callable[[Any], list[Any]]) -> list[Any]:
    found: dict[int, Any] = {}
    unvisited = list(roots)
    while unvisited:
        each = unvisited.pop()
        if id(each) not in found and (type(each) in _LINKS or is_code(each)):
            found[id(each)] = each
            unvisited += parts_of(each)
    return list(found.values())


def _parts_of(node: Any) -> list[Any]:
    """Once for each reference. A class's methods are left out, since they are bound as names."""
    kind = type(node)
    if kind is types.CodeType:
        return [node.co_consts]
    parts = gc.get_referents(node)
    if isinstance(node, type):
        parts += [each for each in vars(node).values() if type(each) in classes.LAYOUT_DESCRIPTORS]
    elif kind is CachedFunction:  # what is in its cache belongs to the tasks
        parts = [each for each in (*parts, node.__wrapped__) if each is node.__wrapped__]
    elif kind is functools.cached_property:
        parts = [node.func]
    elif kind is types.FunctionType:
        with contextlib.suppress(NameError):  # annotations may be evaluated lazily
            annotations = node.__annotations__.values()
            parts = [*gc.get_referents(node), vars(node).get("__wrapped__"), *annotations]
    return parts


def _parts_and_methods_of(node: Any) -> list[Any]:
    return [*_parts_of(node), *(vars(node).values() if isinstance(node, type) else ())]
