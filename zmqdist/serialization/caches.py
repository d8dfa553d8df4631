"""Tells a change in a global from the mere filling of a cache, and notices `cache_clear`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

_SPARSE_FLAGS = ("_has_canonical_format", "_has_sorted_indices")

Entry = tuple[Any, str]
"""An object, and the name of an attribute that reading it will set."""


class CountingClear:
    """Takes the place of a function's `cache_clear`, which leaves no trace on an empty cache."""

    def __init__(self, function: Any) -> None:
        self.count, self._function = 0, function

    def __call__(self) -> None:
        self.count += 1
        type(self._function).cache_clear(self._function)


def times_cleared(function: Any) -> int:
    """For a function under `lru_cache`, since this was first asked."""
    return getattr(vars(function).setdefault("cache_clear", CountingClear(function)), "count", 0)


def empty_entries(objects: Iterable[Any]) -> list[Entry]:
    names_for = functools.cache(_cached_names)
    return [
        (each, name)
        for each in objects
        for name in names_for(type(each))  # type: ignore[arg-type]
        if name not in vars(each)
    ]


def _cached_names(kind: type) -> list[str]:
    if not kind.__dictoffset__:
        return []
    if str(kind.__module__).startswith("scipy.sparse."):
        return list(_SPARSE_FLAGS)
    attributes = {name: each for base in kind.__mro__[::-1] for name, each in vars(base).items()}
    return [k for k, v in attributes.items() if issubclass(type(v), functools.cached_property)]


def were_only_read(
    entries: list[Entry], is_unchanged: Callable[[], bool], digest: Callable[[Any], bytes]
) -> bool:
    """Whether a value `is_unchanged` except that reading has filled some of these entries.

    A property is computed once more, since the program may have assigned it or changed its result.
    """
    filled = [(each, name, vars(each)[name]) for each, name in entries if name in vars(each)]
    try:
        with _emptied(filled):
            return bool(filled and is_unchanged()) and all(
                name in _SPARSE_FLAGS or digest(getattr(each, name)) == digest(value)
                for each, name, value in filled
            )
    except Exception:
        return False


@contextlib.contextmanager
def _emptied(filled: list[tuple[Any, str, Any]]) -> Iterator[None]:
    try:
        for each, name, _ in filled:
            del vars(each)[name]
        yield
    finally:
        for each, name, value in filled:
            vars(each)[name] = value
