"""Functions and classes: which ones a receiver has already, and how it knows one that comes again.

One rule holds everywhere. A receiver that has a definition uses its own, and any other gets a copy.
It has those that it can import, those of its own `__main__` if it runs the same program, and those
that it has sent or received before. So that it knows the last kind, each has an identity.
"""

from __future__ import annotations

import functools
import os
import sys
import types
import typing
import weakref
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, NamedTuple

import cloudpickle

CachedFunction: Any = type(functools.cache(len))
KINDS: Any = (types.FunctionType, type, CachedFunction, typing.NewType)
"""What plain pickle sends as a module and a name."""

MAIN_MODULES = ("__main__", "__mp_main__")  # the second is a script in a child of multiprocessing


class Receiver(NamedTuple):
    """What a sender knows about the definitions that its receiver has."""

    runs_same_program: bool = False
    main_names: Container[str] | None = None
    """The names that its `__main__` is sure to have; None for all that the sender's has."""
    has_launched_code: bool = False
    """It is this process's launcher, or has been sent the same definitions by that."""


STRANGER = Receiver()
LAUNCHER = Receiver(has_launched_code=True)
PEER = Receiver(runs_same_program=True, has_launched_code=True)
"""Another rank of the same program, or this process itself."""


def find(module: str, qualified_name: str) -> Any:
    """What a module that has been imported holds under a dotted name, or None."""
    found: Any = sys.modules.get(module)
    for name in qualified_name.split("."):
        found = getattr(found, name, None)
    return found


def is_importable(definition: Any) -> bool:
    module = definition.__module__
    if module in MAIN_MODULES:
        return False
    name = getattr(definition, "__qualname__", "")
    return not is_sent_by_value(module) and find(module, name) is definition


def is_sent_by_value(module: str) -> bool:
    """As the program may have asked of cloudpickle."""
    names = cloudpickle.list_registry_pickle_by_value()
    return bool(names) and f"{module}.".startswith(tuple(f"{name}." for name in names))


def name_in_main(definition: Any) -> str | None:
    name = getattr(definition, "__qualname__", "")
    is_named = definition.__module__ in MAIN_MODULES and find("__main__", name) is definition
    return name if is_named else None


def has_in_main(receiver: Receiver, name: str) -> bool:
    names = receiver.main_names
    return receiver.runs_same_program and (names is None or name.partition(".")[0] in names)


def main_names() -> list[str]:
    """For another process's `Receiver`."""
    namespace = vars(sys.modules["__main__"]).copy()
    return [name for name, value in namespace.items() if isinstance(value, KINDS)]


def from_main(name: str, load_copy: Callable[[], Any] | None) -> Any:
    """For a name that the receiver was not known to have: its own if it has one by now."""
    if (own := find("__main__", name)) is not None:
        return own
    if load_copy is None:
        raise MissingDefinitionError(f"__main__ has no {name!r} here; define it before init_rpc()")
    return load_copy()


class MissingDefinitionError(AttributeError, RuntimeError):
    """pickle raises the first of these for a missing name, and torch's RPC the second."""


# Identities


@dataclass
class _Record:
    identity: str
    is_own: bool
    is_launched: bool = False
    """It has come from this process's launcher, as a part of a task."""
    version: object = None
    """Of a class that is a copy; None until it has its attributes."""


_records: weakref.WeakKeyDictionary[Any, _Record] = weakref.WeakKeyDictionary()
_by_identity: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def identity_of(definition: Any) -> str:
    if not (record := _records.get(definition)):
        record = _records.setdefault(definition, _Record(os.urandom(8).hex(), is_own=True))
        _by_identity[record.identity] = definition
    return record.identity


def is_own(definition: Any) -> bool:
    """Whether this process has defined it, rather than received it."""
    record = _records.get(definition)
    return not record or record.is_own


def is_launched(definition: Any) -> bool:
    record = _records.get(definition)
    return bool(record and record.is_launched)


def adopt(identity: str, definition: Any) -> None:
    """Note a definition that has come from the launcher."""
    _records.setdefault(definition, _Record(identity, is_own=False)).is_launched = True
    _by_identity[identity] = definition


def with_identity(identity: str) -> Any:
    return _by_identity.get(identity)


def known(identity: str, name: str) -> Any:
    """The name serves a receiver that another launcher has started from the same program."""
    found = _by_identity.get(identity)
    if found is None and (found := find("__main__", name)) is None:
        raise MissingDefinitionError(f"{name!r} has not been sent to this process")
    return found


def note_copy(identity: str, cls: type) -> Any:
    """Returns the class to use, which another thread may have made meanwhile."""
    cls = _by_identity.setdefault(identity, cls)
    _records.setdefault(cls, _Record(identity, is_own=False))
    return cls


def is_outdated(cls: type, version: object) -> bool:
    record = _records[cls]
    return not record.is_own and (record.version is None or version not in (None, record.version))


def note_version(cls: type, version: object) -> None:
    _records[cls].version = version or "the first"
