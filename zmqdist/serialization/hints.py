"""Copies the parts of type hints that pickle would look for in the receiver's `__main__`."""

from __future__ import annotations

import typing
from typing import Any

from zmqdist.serialization import definitions

KIND_NAMES = frozenset(
    ["ParamSpec", "ParamSpecArgs", "ParamSpecKwargs", "TypeVarTuple", "TypeAliasType"]
)


def reduce(value: Any) -> Any:
    """As `Pickler.reducer_override`, for an object whose class has one of those names."""
    kind = type(value)
    if kind is not getattr(typing, kind.__name__, None):
        return NotImplemented
    if kind in (typing.ParamSpecArgs, typing.ParamSpecKwargs):
        return kind, (value.__origin__,)
    module, name = value.__module__, value.__name__
    if module not in definitions.MAIN_MODULES and definitions.find(module, name) is value:
        return NotImplemented
    if kind.__name__ != "TypeAliasType":
        return kind, (name,)
    if value.__type_params__:
        return _generic_alias, (kind, name, value.__value__, value.__type_params__)
    holder: list[Any] = []
    return _alias, (module, name, holder), (holder, value.__value__), None, None, _fill_alias


def _generic_alias(kind: Any, name: str, value: Any, parameters: tuple[Any, ...]) -> Any:
    return kind(name, value, type_params=parameters)


def _alias(module: str, name: str, holder: list[Any]) -> Any:
    """The value may lead back to the alias, and only the statement lets it come later."""
    made: dict[str, Any] = {}
    exec(f"type {name} = _holder[0]", {"__name__": module, "_holder": holder}, made)
    return made[name]


def _fill_alias(alias: Any, state: tuple[list[Any], Any]) -> None:
    state[0].append(state[1])
