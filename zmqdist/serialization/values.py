"""Sorts values by whether they can change, and by whether their identity matters."""

from __future__ import annotations

import enum
import types
from typing import Any

from zmqdist.serialization.definitions import KINDS

_CONSTANTS = frozenset([type(None), bool, int, float, complex, str, bytes, range, object])
_BY_NAME = (type, enum.Enum, types.ModuleType, types.CodeType, types.BuiltinFunctionType)
_LONGEST_CONSTANT_TUPLE = 32
_PARTS_OF_CODE = (*KINDS, types.CellType, property, classmethod, staticmethod)
_STATELESS = frozenset(["dtype", "layout", "ufunc", "Logger", "RootLogger", "TypeVar"])


def is_constant(value: Any) -> bool:
    """Whether it cannot change, or travels as a name. Such a value needs no fingerprint."""
    if type(value) is tuple and len(value) <= _LONGEST_CONSTANT_TUPLE:
        return all(map(is_constant, value))
    if type(value) is types.BuiltinMethodType:
        return isinstance(value.__self__, (types.ModuleType, type, type(None)))
    return type(value) in _CONSTANTS or isinstance(value, _BY_NAME)


def can_be_shared(value: Any) -> bool:
    if type(value) is object:  # a sentinel, which is nothing but its identity
        return True
    return type(value) not in (tuple, frozenset) and not is_constant(value)


def has_state(value: Any) -> bool:
    """Whether it is data that a task may change. What is hashed by its contents is not."""
    if is_constant(value) or isinstance(value, _PARTS_OF_CODE):
        return False
    try:
        is_hashed_by_identity = hash(value) in (id(value), object.__hash__(value))
    except Exception:
        return True
    return is_hashed_by_identity and type(value).__name__ not in _STATELESS


def has_identity(value: Any) -> bool:
    """Whether a copy of it is no substitute."""
    return type(value) is object or has_state(value)
