"""The pickler for functions that have no importable name."""

import functools
import marshal
import pickle
import sys
import types
import typing
import weakref
from typing import Any

import cloudpickle

_CachedFunction: Any = type(functools.cache(len))
NAMED_KINDS: Any = (types.FunctionType, type, _CachedFunction, typing.NewType)
"""What plain pickle sends as a module and a name."""


class ClosurePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Adds what cloudpickle lacks. It also drops a function's file name, and tracebacks would then
    show no source."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.CodeType:
            return _load_code, (sys.implementation.cache_tag, marshal.dumps(value))
        if kind is _CachedFunction and not _is_importable(value):
            attributes = {k: v for k, v in vars(value).items() if k != "cache_parameters"}
            return _cached, (value.__wrapped__, value.cache_parameters()), attributes
        if kind is typing.NewType and not _is_importable(value):
            return kind, (value.__qualname__, value.__supertype__), vars(value)
        if kind is weakref.WeakKeyDictionary:  # as in a `singledispatch` function
            return kind, (), None, None, iter(list(value.items()))
        return super().reducer_override(value)


def find(module: str, qualified_name: str) -> Any:
    """What a module that has been imported holds under a dotted name, or None."""
    found: Any = sys.modules.get(module)
    for name in qualified_name.split("."):
        found = getattr(found, name, None)
    return found


def _is_importable(value: Any) -> bool:
    module = value.__module__
    return module != "__main__" and find(module, getattr(value, "__qualname__", "")) is value


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _load_code(python: str, code: bytes) -> Any:
    """Bytecode from another version of Python would crash this one."""
    if python != sys.implementation.cache_tag:
        raise pickle.UnpicklingError(
            f"a function from {python} cannot run on {sys.implementation.cache_tag}; use one "
            "version of Python, or define the function in a module that both sides can import"
        )
    return marshal.loads(code)
