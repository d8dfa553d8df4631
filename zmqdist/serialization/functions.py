"""Copies a function that the receiver cannot import: its code, its closure and its globals.

cloudpickle would give every copy a namespace of its own, and drop its file's name. Here the
pickler chooses the namespace, so that globals can last.
"""

from __future__ import annotations

import builtins
import contextlib
import dis
import functools
import importlib
import linecache
import marshal
import pickle
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from zmqdist.serialization.caches import CountingClear

BASICS = ("__name__", "__package__", "__path__", "__file__")
"""The globals that every copied function gets, whether or not its code mentions them."""

_ATTRIBUTES = (
    *("__name__", "__qualname__", "__module__", "__doc__"),
    *("__defaults__", "__kwdefaults__", "__annotations__", "__type_params__"),
)
Reduction = tuple[Any, ...]


class Names(NamedTuple):
    """What a function's code mentions, with the code that is nested in it."""

    globals: tuple[str, ...]
    read: frozenset[str]
    assigned: frozenset[str]
    """These two are among the globals."""
    all: frozenset[str]
    updated_attributes: frozenset[str]
    """Those that it both reads and assigns."""


_names: weakref.WeakKeyDictionary[types.CodeType, Names] = weakref.WeakKeyDictionary()


def names_in(code: types.CodeType) -> Names:
    """The cache is weak, since held_code.py takes code that stays alive to be in use."""
    return _names.get(code) or _names.setdefault(code, _find_names(code))


def _find_names(code: types.CodeType) -> Names:
    by_use: dict[str, set[str]] = {}
    for instruction in dis.get_instructions(code):
        if instruction.opcode in dis.hasname:
            by_use.setdefault(instruction.opname, set()).add(instruction.argval)

    def used_in(*operations: str) -> set[str]:
        return set().union(*(by_use.get(operation, ()) for operation in operations))

    in_class_body = used_in("LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS") - used_in("STORE_NAME")
    read, assigned = (
        used_in("LOAD_GLOBAL") | in_class_body,
        used_in("STORE_GLOBAL", "DELETE_GLOBAL"),
    )
    mentioned, updated = set(code.co_names), used_in("LOAD_ATTR") & used_in("STORE_ATTR")
    for nested in (names_in(each) for each in code.co_consts if isinstance(each, types.CodeType)):
        read, assigned = read | nested.read, assigned | nested.assigned
        mentioned, updated = mentioned | nested.all, updated | nested.updated_attributes
    names = sorted((read | assigned).difference(BASICS))
    return Names(tuple(names), *map(frozenset, (read, assigned, mentioned, updated)))


def submodules(module: types.ModuleType, mentioned: frozenset[str]) -> Iterator[str]:
    """After `import xml.dom`, the global is only `xml`, so the receiver must import the rest."""
    attributes = vars(module)
    for name in attributes.keys() & mentioned if "__path__" in attributes else ():
        child, full_name = attributes[name], f"{module.__name__}.{name}"
        if isinstance(child, types.ModuleType) and child.__name__ == full_name:
            yield full_name
            yield from submodules(child, mentioned)


def basics_of(namespace: dict[str, Any]) -> dict[str, Any]:
    return {name: namespace[name] for name in BASICS if name in namespace}


def reduce_function(
    function: types.FunctionType, namespace: object, values: dict[str, Any], imports: list[str]
) -> Reduction:
    """`namespace` must unpickle as a dict, to which the function then adds the globals `values`."""
    attributes = {}
    for name in _ATTRIBUTES:
        with contextlib.suppress(AttributeError, NameError):  # annotations may be evaluated lazily
            value = getattr(function, name)
            # Globals that have a function in common must not seem to share data through it.
            attributes[name] = value.copy() if type(value) is dict else value
    arguments = function.__code__, namespace, function.__closure__
    state = imports, values, attributes, dict(vars(function))
    return _function, arguments, state, None, None, _fill_function


def _function(code: types.CodeType, namespace: dict[str, Any], cells: Any) -> types.FunctionType:
    namespace.setdefault("__builtins__", builtins)
    return types.FunctionType(code, namespace, None, None, cells)


def _fill_function(function: types.FunctionType, state: tuple[Any, ...]) -> None:
    imports, values, attributes, extras = state
    for name in imports:
        importlib.import_module(name)
    function.__globals__.update(values)
    for name, value in attributes.items():
        setattr(function, name, value)
    vars(function).update(extras)


def reduce_cell(cell: types.CellType) -> Reduction:
    """The contents come afterwards, since they may lead back to the cell."""
    try:
        return _cell, (), (cell.cell_contents,), None, None, _fill_cell
    except ValueError:  # it is empty
        return _cell, ()


def _cell() -> types.CellType:
    return types.CellType()


def _fill_cell(cell: types.CellType, state: tuple[Any]) -> None:
    (cell.cell_contents,) = state


def reduce_cached(function: Any) -> Reduction:
    """For a function under `lru_cache`. The copy's cache starts empty."""
    attributes = {k: v for k, v in vars(function).items() if k != "cache_parameters"}
    if isinstance(attributes.get("cache_clear"), CountingClear):
        del attributes["cache_clear"]
    return _cached, (function.__wrapped__, function.cache_parameters()), attributes


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def reduce_code(code: types.CodeType) -> Reduction:
    """A notebook's cell has no file, so its lines come along, for tracebacks and `inspect`."""
    entry: Any = linecache.cache.get(code.co_filename, ())
    has_no_file = len(entry) == 4 and entry[1] is None
    return _code, (sys.implementation.cache_tag, marshal.dumps(code), entry if has_no_file else ())


def _code(python: str, marshalled: bytes, source: Any) -> types.CodeType:
    """Bytecode from another version of Python would crash this one."""
    if python != sys.implementation.cache_tag:
        raise pickle.UnpicklingError(
            f"a function from {python} cannot run on {sys.implementation.cache_tag}; use one "
            "version of Python, or define the function in a module that both sides can import"
        )
    code: types.CodeType = marshal.loads(marshalled)
    if source:
        linecache.cache[code.co_filename] = source
    return code
