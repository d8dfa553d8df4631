"""Finds which of the program's values have changed, and makes the new copies, for one task."""

from __future__ import annotations

import functools
import pickle
import sys
from collections.abc import Mapping
from typing import Any

from zmqdist.serialization import caches, modules
from zmqdist.serialization.copies import Copy, Handle, Record, constant_parts
from zmqdist.serialization.kept_globals import IMPORTED
from zmqdist.serialization.lasting import Fingerprint, Needs, Place, Scanner
from zmqdist.serialization.values import can_be_shared, has_identity, has_state, is_constant


class UnknowableError(ValueError):
    """It cannot be known whether the program has changed a global."""


class Changes:
    """Each value is looked at once. A `title` is what an error calls it."""

    def __init__(self, record: Record) -> None:
        self.new_copies: dict[Copy, Fingerprint] = {}
        self.new_by_id: dict[int, Copy] = {}
        self.referred_to: dict[Handle, None] = {}
        self.apart: set[int] = set()
        """The ids of objects that are sent anew, although a copy may hold them."""
        self._record = record
        self._unchanged: set[Copy] = set()
        self._scans: dict[int, Fingerprint] = {}
        self._classes: dict[type, Copy] = {}

    def copy_of(self, value: Any, title: str) -> Copy:
        copy = self.new_by_id.get(id(value)) or self._record.copies.get(id(value))
        if copy and self.is_unchanged(copy, title):
            return copy
        copy = self._new_copy(value, title)
        if can_be_shared(value) or not is_constant(value):
            self.new_by_id[id(value)] = copy
        return copy

    def copy_apart(self, value: Any, title: str) -> Copy:
        """One that shares nothing with the earlier copies, and does not replace them."""
        copy = self._new_copy(value, title)
        self.apart.update(self.new_copies[copy].objects)
        return copy

    def copy_of_class(self, cls: type) -> Copy:
        if not (copy := self._record.classes.get(cls) or self._classes.get(cls)):
            try:
                copy = self._classes[cls] = Copy(cls, self._scanner().scan_class(cls))
            except Exception as error:
                raise _unpicklable(f"the class {cls.__qualname__}", error) from error
        return copy

    def has_been_sent(self, value: Any) -> bool:
        copies = self._record.copies
        return id(value) in copies or any(id(value) in each.objects for each in copies.values())

    def assume_changed(self, value: Any, title: str) -> None:
        """As if the program had changed all that is in it, which other copies may hold too."""
        objects = self.scan(value, title).objects
        state = {key for key, each in objects.items() if has_state(each)}
        for copy in self._record.copies.values():
            copy.is_stale |= copy.value is value or not state.isdisjoint(copy.objects)

    def is_unchanged(self, copy: Copy, title: str) -> bool:
        if copy.is_stale or copy in self._unchanged:
            return not copy.is_stale
        if copy.parts is not None:
            copy.is_stale = bool(copy.parts) and not copy.has_same_parts()
        elif copy.digest and not self._matches(copy, title):
            copy.is_stale = True
        self._unchanged.add(copy)
        return not copy.is_stale

    def places_of(self, objects: Mapping[int, Any]) -> dict[int, Place]:
        """Where the other processes have those of the objects that an unchanged copy holds."""
        places: dict[int, Place] = {}
        for copy in list(self._record.copies.values()):
            if not copy.objects.keys().isdisjoint(objects) and self.is_unchanged(copy, "a global"):
                self.referred_to[copy.handle] = None
                places |= {key: place for key, place in copy.places() if key in objects}
        return places

    def stable_digest(self, value: Any) -> bytes | None:
        try:
            first, second = (self.scan(value, "").digest for _ in range(2))
        except pickle.PicklingError:
            return None
        return first if first == second else None

    def scan(self, value: Any, title: str) -> Fingerprint:
        try:
            return self._scanner().scan(value)
        except Exception as error:
            raise _unpicklable(title, error) from error

    def _scanner(self) -> Scanner:
        return Scanner(self._record.scopes, self._record.by_reference)

    def _new_copy(self, value: Any, title: str) -> Copy:
        fingerprint = self._scans.pop(id(value), None) or self.scan(value, title)
        self._check_classes(fingerprint.needs)
        self._note_imported(fingerprint)
        copy = Copy(value, fingerprint.needs, fingerprint.digest, constant_parts(value))
        self.new_copies[copy] = fingerprint
        self._unchanged.add(copy)
        return copy

    def _check_classes(self, needs: Needs) -> None:
        """A copy is made only if the classes that it needs can be sent too."""
        unvisited, seen = list(needs.classes), set[type]()
        while unvisited:
            if (cls := unvisited.pop()) not in seen and cls not in self._record.classes:
                seen.add(cls)
                unvisited += self.copy_of_class(cls).needs.classes

    def _note_imported(self, fingerprint: Fingerprint) -> None:
        """An object that one of the user's modules holds is that module's; see imported.py."""
        objects, needs = fingerprint.objects, fingerprint.needs
        for key in objects.keys() & self._in_modules.keys() if objects else ():
            namespace, name = self._in_modules[key]
            if has_identity(objects[key]):
                scope = self._record.scopes.of_namespace(namespace)
                if scope[0] == IMPORTED:
                    needs.keys[scope, name] = None
                    needs.modules.add(scope[1])

    @functools.cached_property
    def _in_modules(self) -> dict[int, tuple[dict[str, Any], str]]:
        """A module comes after those that it imports, so the first with an object has made it."""
        namespaces = map(modules.attributes_of, reversed(sys.modules.copy().values()))
        return {
            id(value): (namespace, name)
            for namespace in filter(modules.is_users, namespaces)
            for name, value in namespace.copy().items()
            if not str(name).startswith("__")
        }

    def _matches(self, copy: Copy, title: str) -> bool:
        try:
            fingerprint = self.scan(copy.value, title)
        except pickle.PicklingError:
            return False
        if copy.matches(fingerprint) or self._was_only_read(copy):
            return True
        if self._record.strict and self.scan(copy.value, title).digest != fingerprint.digest:
            raise UnknowableError(
                f"{title} gives another pickle each time, so nothing would show whether you have "
                "changed it; send it with ranks.push, and the ranks keep it until you push another"
            )
        self._scans[id(copy.value)] = fingerprint
        return False

    def _was_only_read(self, copy: Copy) -> bool:
        if not caches.were_only_read(
            copy.empty_caches,
            lambda: copy.matches(self.scan(copy.value, "")),
            lambda value: self.scan(value, "").digest,
        ):
            return False
        copy.digest = self.scan(copy.value, "").digest
        copy.empty_caches = caches.empty_entries(copy.objects.values())
        return True


def _unpicklable(title: str, error: Exception) -> pickle.PicklingError:
    return pickle.PicklingError(f"{title} cannot be copied ({error})")
