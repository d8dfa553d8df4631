"""Notices a change in a class's methods and constants, in far less time than pickling takes."""

from __future__ import annotations

import gc
import operator
import types
from typing import Any

from zmqdist.serialization.pickling import dataclass_markers
from zmqdist.serialization.values import is_constant


class Snapshot:
    """What a class and the mutable parts of some of its attributes referred to, at one moment."""

    def __init__(self, cls: type, parts: list[Any]) -> None:
        self._attributes, self._parts = vars(cls), parts
        self._before = self._referents()

    def still_holds(self) -> bool:
        now = self._referents()
        return len(now) == len(self._before) and all(map(operator.is_, now, self._before))

    def _referents(self) -> list[Any]:
        return [*self._attributes, *self._attributes.values(), *gc.get_referents(*self._parts)]


def mutable_parts(attribute: Any) -> list[Any] | None:
    """None if it holds data, for which only a fingerprint will do."""
    parts: dict[int, Any] = {}
    unvisited = [attribute]
    while unvisited:
        each = unvisited.pop()
        if is_constant(each) or id(each) in parts or id(each) in dataclass_markers():
            continue
        parts[id(each)], kind = each, type(each)
        if kind is types.FunctionType:
            for table in (vars(each), each.__kwdefaults__ or {}):
                parts[id(table)] = table
                unvisited += table.values()
            unvisited += *(each.__defaults__ or ()), *(each.__closure__ or ())
        elif kind in (classmethod, staticmethod):
            unvisited.append(each.__func__)
        elif kind in (property, types.CellType) or kind.__name__ == "_tuplegetter":
            unvisited += gc.get_referents(each)
        elif kind is not set or each:  # a dataclass's `__repr__` has an empty one
            return None
    return list(parts.values())
