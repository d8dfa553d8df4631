"""The entries in a program's record of its globals' copies, and how a change in one is noticed."""

from __future__ import annotations

import itertools
import operator
import types
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from zmqdist.serialization.caches import Entry
from zmqdist.serialization.kept_globals import Key
from zmqdist.serialization.lasting import ByReference, Fingerprint, Needs, Place, Scopes
from zmqdist.serialization.pickling import Packed
from zmqdist.serialization.snapshots import Snapshot
from zmqdist.serialization.values import is_constant as is_constant

MISSING: Any = object()
"""In place of the value of a global that the program does not have."""

_serials = itertools.count(1)


@dataclass(eq=False)
class Delivery:
    """Values and classes that were pickled together."""

    packed: Packed
    serials: list[int]
    requires: list[Handle]
    """The earlier copies that it refers to."""


@dataclass(eq=False)
class Handle:
    """Stands for a copy, which the other processes keep for as long as this object lives."""

    serial: int = field(default_factory=_serials.__next__)
    delivery: Delivery | None = None


@dataclass(eq=False)
class Copy:
    """One value as it was when it was sent."""

    value: Any
    needs: Needs
    digest: bytes | None = None
    """None if no change is looked for."""
    parts: list[Any] | None = None
    """If not None, the value is unchanged for as long as it has these very parts."""
    objects: dict[int, Any] = field(default_factory=dict)
    """By id, the objects inside it that other values may share, in the order of its table."""
    handle: Handle = field(default_factory=Handle)
    empty_caches: list[Entry] = field(default_factory=list)
    holder: Key | None = None
    """For an argument: the global in which it was found."""
    is_stale: bool = False
    is_pushed: bool = False

    def places(self) -> Iterator[tuple[int, Place]]:
        """For the ids of its objects."""
        return ((key, (self.handle.serial, index)) for index, key in enumerate(self.objects, 1))

    def has_same_parts(self) -> bool:
        parts, before = constant_parts(self.value), self.parts
        if parts is None or before is None:
            return False
        return len(parts) == len(before) and all(map(operator.is_, parts, before))

    def matches(self, fingerprint: Fingerprint) -> bool:
        """An object that has been replaced by an equal one counts as a change too."""
        has_same_objects = self.objects.keys() <= fingerprint.objects.keys()
        return self.digest == fingerprint.digest and has_same_objects


@dataclass(eq=False)
class Binding:
    """A global that has been set to a copy."""

    key: Key
    original: Copy
    """The program's own value. It differs from what was sent only after a push."""
    handle: Handle
    needs: Needs
    is_pushed: bool = False
    is_updated: bool = False
    """Some function both reads and assigns it."""
    is_reassigned: bool = False
    """Some process has given it another value."""
    serial: int = field(default_factory=_serials.__next__)


class Attributes(NamedTuple):
    """Of a class. The bindings of its methods and constants stand while the snapshot holds."""

    snapshot: Snapshot
    bindings: dict[Key, Binding]
    needs: Needs
    others: list[str]


class Record:
    """What has been sent. `by_reference` is described in lasting.py.

    If it is `strict`, a task raises `UnknowableError` where a change could not be seen. Otherwise
    the processes keep their own value, or get a new copy if there is no stable fingerprint.
    """

    def __init__(self, by_reference: ByReference, strict: bool) -> None:
        self.scopes, self.by_reference, self.strict = Scopes(), by_reference, strict
        self.bindings: dict[Key, Binding] = {}
        self.copies: dict[int, Copy] = {}
        """By the id of the value."""
        self.classes: OrderedDict[type, Copy] = OrderedDict()
        """The one that was used last is last."""
        self.attributes: dict[type, Attributes] = {}
        self.updated_attributes: set[str] = set()
        """The names of those that some function both reads and assigns."""
        self.own_imports: dict[Key, Any] = {}
        """Globals of a module for which the other processes' own import has to do."""


def constant_parts(value: Any) -> list[Any] | None:
    """For the usual values, which are much quicker to compare by their parts than to pickle."""
    if type(value) is not types.FunctionType:
        return [] if is_constant(value) else None
    parts = [value.__code__, *(value.__defaults__ or ())]
    if value.__kwdefaults__ or value.__dict__:
        for name, part in (*(value.__kwdefaults__ or {}).items(), *value.__dict__.items()):
            parts += name, part
    try:
        parts += [cell.cell_contents for cell in value.__closure__ or ()]
    except ValueError:  # a cell is empty
        return None
    return parts if len(parts) == 1 or all(map(is_constant, parts)) else None
