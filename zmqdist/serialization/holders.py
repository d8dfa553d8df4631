"""Looks a little way into the program's globals, for an object that was reached by another path."""

from __future__ import annotations

import gc
import types
from typing import Any

from zmqdist.serialization import modules
from zmqdist.serialization.definitions import KINDS

# The search must stay quick however much data the program has.
_MOST_ITEMS, _MOST_ITEMS_TO_ENTER = 1000, 100
_REDUCE: Any = object.__reduce__


def parts_of(value: Any) -> list[Any]:
    """Its attributes or items, and then theirs."""
    parts = contents_of(value)
    if len(parts) <= _MOST_ITEMS_TO_ENTER:
        for part in parts.copy():
            parts += contents_of(part)
    return parts


def contents_of(value: Any) -> list[Any]:
    """None of the object's own code runs, since it may be a lazy proxy."""
    kind = type(value)
    if kind in (list, tuple):
        return list(value) if len(value) <= _MOST_ITEMS else []
    if issubclass(kind, dict):
        return list(dict.values(value)) if dict.__len__(value) <= _MOST_ITEMS else []
    if not kind.__dictoffset__ or issubclass(kind, KINDS):
        return []
    reduce: Any = kind.__reduce__
    if type(reduce) is types.MethodDescriptorType and reduce is not _REDUCE:
        # Asking a `partial` for its `__dict__` would make one, which changes its pickle.
        tables = [each for each in gc.get_referents(value) if type(each) is dict]
        return contents_of(tables[-1]) if tables else []
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return []
    if issubclass(kind, types.ModuleType) and not modules.is_users(attributes):
        return []
    return contents_of(attributes) if type(attributes) is dict else []
