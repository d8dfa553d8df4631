"""Follows IPython's `%autoreload`, which gives a module's functions new code in place."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
import types
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

_versions: defaultdict[tuple[str, str], weakref.WeakValueDictionary[int, Any]]
_versions = defaultdict(weakref.WeakValueDictionary)
"""By module and name, the functions and classes of earlier reloads, which a reload updates too."""


def is_possible() -> bool:
    return "IPython.extensions.autoreload" in sys.modules


class Stamp:
    """A module's code at one moment."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._time, self._code = self._file_time(), self._code_now()

    def is_outdated(self) -> bool:
        """An edit alone is not enough, since the program may still be running the old code."""
        return self._file_time() != self._time and self._code_now() != self._code

    def has_old_code_changed(self) -> bool:
        """After a full reload, IPython gives the new code to the module's old functions too."""
        return any(function.__code__ is not code for function, code, *_ in self._code)

    def _file_time(self) -> int | None:
        try:
            return os.stat(self._namespace["__file__"]).st_mtime_ns
        except (KeyError, OSError):
            return None

    def _code_now(self) -> list[tuple[Any, ...]]:
        functions = _functions_in(self._namespace, self._namespace.get("__name__"))
        return [(f, f.__code__, id(f.__defaults__), id(f.__kwdefaults__)) for f in functions]


def _functions_in(names: Mapping[str, Any], module: object, depth: int = 3) -> Iterator[Any]:
    for value in list(names.values()):
        if not issubclass(type(value), type):
            yield from _layers_of(value)
        elif depth and value.__module__ == module:
            yield from _functions_in(vars(value), module, depth - 1)


def _layers_of(value: Any) -> list[Any]:
    """The functions in a function or a descriptor, with those that they decorate."""
    kind = type(value)
    if kind is property:
        return [f for each in (value.fget, value.fset, value.fdel) for f in _layers_of(each)]
    if kind in (classmethod, staticmethod):
        return _layers_of(value.__func__)
    if kind is functools.cached_property:
        return _layers_of(value.func)
    if kind is not types.FunctionType and kind.__module__ != "functools":
        return []
    own = [value] if kind is types.FunctionType else []
    return own + _layers_of(getattr(value, "__wrapped__", None))


def patch(module: types.ModuleType, is_reloaded: bool) -> None:
    """In the other process. Unless it `is_reloaded` too, the module keeps its data and classes."""
    names = vars(module)
    before = {name: value for name, value in names.items() if not name.startswith("__")}
    importlib.reload(module)
    for name, value in before.items() if is_reloaded else ():
        if issubclass(type(value), type) or _layers_of(value):
            for earlier in list(_versions[module.__name__, name].values()):
                _stays(earlier, names.get(name, earlier), module.__name__)
            with contextlib.suppress(TypeError):  # a descriptor has no weak references
                _versions[module.__name__, name][id(value)] = value
    old = {k: v for k, v in before.items() if _stays(v, names.get(k, v), module.__name__)}
    if not is_reloaded:
        names.update(old)


def _stays(old: Any, new: Any, module: str) -> bool:
    """Gives the old object the new one's code. False if it has to be replaced instead."""
    if old is not new and issubclass(type(old), type) and issubclass(type(new), type):
        for name, value in list(vars(new).items()) if old.__module__ == module else ():
            if _layers_of(value) and not _stays(vars(old).get(name), value, module):
                setattr(old, name, value)
        return True
    olds, news = _layers_of(old), _layers_of(new)
    if [f.__code__.co_freevars for f in olds] != [f.__code__.co_freevars for f in news]:
        return False
    for function, fresh in zip(olds, news, strict=True):
        for attribute in ("__code__", "__defaults__", "__kwdefaults__"):
            setattr(function, attribute, getattr(fresh, attribute))
    if hasattr(type(old), "cache_clear") and olds:
        old.cache_clear()
    return True
