"""Finds what one task needs of the program's globals.

It follows the globals that the task's code uses, then those that their values' code uses, and so
on. Nothing is added to the record until all that is new has been pickled.
"""

from __future__ import annotations

import pickle
import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any

from zmqdist.serialization import definitions, functions, holders, lasting, modules, snapshots
from zmqdist.serialization.changes import Changes, UnknowableError
from zmqdist.serialization.copies import MISSING, Attributes, Binding, Copy, Handle, Record
from zmqdist.serialization.delivery import deliver
from zmqdist.serialization.held_code import Held
from zmqdist.serialization.kept_globals import CLASS, IMPORTED, MODULE, Key, Scope
from zmqdist.serialization.lasting import Needs
from zmqdist.serialization.values import has_identity, has_state, is_constant


class Plan:
    def __init__(self, record: Record) -> None:
        self.changes = Changes(record)
        self.bindings: dict[Key, Binding | None] = {}
        self.classes: dict[type, Copy] = {}
        self.held_classes: set[type] = set()
        """Those of the classes that the task itself does not lead to."""
        self.modules: set[str] = set()
        self.imports: dict[str, None] = {}
        self.new_handles: list[Handle] = []
        self.new_bindings: list[Binding] = []
        self._record = record
        self._unvisited: list[Needs] = []
        self._code: list[functions.Names] = []
        self._read: list[Binding] = []
        self._reexamined: list[type] = []
        self._is_lenient = False

    def push(self, values: Mapping[Key, Any]) -> None:
        """Pushing a global's own value resets it, and pushing a class resets its attributes."""
        record, pushed = self._record, dict(values)
        record.attributes.clear()
        for cls in values.values():
            if (
                isinstance(cls, type)
                and lasting.is_copied(cls)
                and not definitions.is_importable(cls)
            ):
                record.scopes.names[scope := lasting.class_scope(cls)] = vars(cls)
                pushed |= {(scope, name): vars(cls)[name] for name in lasting.attribute_names(cls)}
        for key, value in pushed.items():
            if self._own(key) is value and self.changes.has_been_sent(value):
                self.changes.assume_changed(value, _title(key))
        for key, value in pushed.items():
            self._push(key, value)

    def include_arguments(self, objects: dict[int, Any], scopes: Iterable[Scope]) -> None:
        """Those of a task's objects that are globals, or are near the top of one, last too."""
        wanted, names = set(objects), self._record.scopes.names
        candidates = [((s, name), v) for s in scopes for name, v in list(names[s].items())]

        def include(value: Any, holder: Key) -> None:
            if id(value) in wanted and has_identity(value):
                copy = self.changes.copy_of(value, _title(holder))
                copy.holder = holder
                self._unvisited.append(copy.needs)
                inside = self.changes.new_copies.get(copy, copy).objects
                wanted.difference_update(inside, map(id, holders.parts_of(value)))

        for key, value in candidates:
            if id(value) in wanted:
                include(value, key)
        for key, value in candidates:
            if not wanted.isdisjoint(map(id, parts := holders.parts_of(value))):
                for part in parts:
                    include(part, key)

    def include(self, needs: Needs) -> None:
        self._unvisited.append(needs)
        self._visit()
        if self._record.strict:
            self._refuse_unseen_assignments()

    def include_held(self, held: Iterable[Held]) -> None:
        """The code that the other processes have kept may well not run in this task.

        So a global of it that cannot be pickled is no error. The processes lose that name instead.
        """
        self._is_lenient, used = True, set(self.classes)
        for keys, identities in held:
            for key in keys:
                self._binding(key)
            for cls in map(definitions.with_identity, identities):
                if cls in self._record.classes and cls not in self.classes:
                    self._include_class(cls)
        self._visit()
        self.held_classes = self.classes.keys() - used

    def commit(self) -> None:
        record, changes = self._record, self.changes
        new_classes = {cls: c for cls, c in self.classes.items() if cls not in record.classes}
        if changes.new_copies or new_classes:
            bindings = filter(None, self.bindings.values())
            self.new_handles = deliver(record, changes, new_classes, bindings)
        for cls, copy in self.classes.items():
            record.classes[cls] = copy
            record.classes.move_to_end(cls)
        record.copies |= changes.new_by_id
        for key, binding in self.bindings.items():
            if not binding:
                record.bindings.pop(key, None)
            elif record.bindings.get(key) is not binding:
                record.bindings[key] = binding
                self.new_bindings.append(binding)
        for cls in self._reexamined:
            record.attributes[cls] = self._attributes_of(cls)

    def _visit(self) -> None:
        while self._unvisited:
            needs = self._unvisited.pop()
            self.modules |= needs.modules
            for scope, names in needs.functions:
                self._code.append(names)
                for name in names.globals:
                    if binding := self._binding((scope, name)):
                        self._note_use(binding, name, names)
            for key in needs.keys:
                self._binding(key)
            for cls in needs.classes:
                if cls not in self.classes:
                    self._include_class(cls)

    def _note_use(self, binding: Binding, name: str, names: functions.Names) -> None:
        if isinstance(value := binding.original.value, types.ModuleType):
            self.imports |= dict.fromkeys(functions.submodules(value, names.all))
        elif name in names.read and binding.key[0][0] != IMPORTED:
            binding.is_updated |= name in names.assigned
            self._read.append(binding)

    def _include_class(self, cls: type) -> None:
        record, scope = self._record, lasting.class_scope(cls)
        self.classes[cls] = copy = self.changes.copy_of_class(cls)
        if (known := record.attributes.get(cls)) and known.snapshot.still_holds():
            self.bindings.update(known.bindings)
            self._unvisited.append(known.needs)
            names = known.others
        else:
            record.scopes.names[scope] = vars(cls)
            self._unvisited.append(copy.needs)
            self._reexamined.append(cls)
            names = lasting.attribute_names(cls)
        for name in names:
            self._binding((scope, name))

    def _attributes_of(self, cls: type) -> Attributes:
        scope, needs = lasting.class_scope(cls), Needs()
        bindings, parts, others = {}, [], []
        needs.add(self.classes[cls].needs)
        for name in lasting.attribute_names(cls):
            binding = self.bindings.get((scope, name))
            if binding and (own := snapshots.mutable_parts(binding.original.value)) is not None:
                bindings[binding.key] = binding
                needs.add(binding.needs)
                parts += own
            else:
                others.append(name)
        return Attributes(snapshots.Snapshot(cls, parts), bindings, needs, others)

    def _own(self, key: Key) -> Any:
        return self._record.scopes.names[key[0]].get(key[1], MISSING)

    def _binding(self, key: Key) -> Binding | None:
        if key in self.bindings:
            return self.bindings[key]
        value, binding = self._own(key), self._record.bindings.get(key)
        if not (
            binding
            and binding.original.value is value
            and self.changes.is_unchanged(binding.original, _title(key))
        ):
            binding = None if value is MISSING else self._bind(key, value)
        self.bindings[key] = binding
        if binding:
            self._unvisited.append(binding.needs)
        return binding

    def _bind(self, key: Key, value: Any) -> Binding | None:
        own_imports, kind = self._record.own_imports, key[0][0]
        if own_imports.get(key, MISSING) is value or (kind == MODULE and self._stays(key, value)):
            own_imports[key] = value
            return None
        try:
            copy = self.changes.copy_of(value, _title(key))
        except pickle.PicklingError:
            if kind == IMPORTED:
                own_imports[key] = value
            elif not self._is_lenient:
                raise
            return None
        return Binding(key, copy, copy.handle, copy.needs)

    def _stays(self, key: Key, value: Any) -> bool:
        """Whether a test module's global is imported, or belongs to the process that holds it."""
        if is_constant(value):
            return False
        try:
            return _is_imported(key, value) or self.changes.scan(value, "").needs.has_locks
        except pickle.PicklingError:
            return True

    def _push(self, key: Key, value: Any) -> None:
        """The program's own value is only watched, so that a change in it still counts."""
        changes, own = self.changes, self._own(key)
        is_anothers = own is not value and has_state(value) and changes.has_been_sent(value)
        copy = original = (changes.copy_apart if is_anothers else changes.copy_of)(
            value, _title(key)
        )
        if own is not value:
            original = Copy(own, Needs(), changes.stable_digest(own))
        elif copy.parts is None:
            copy.digest, copy.is_pushed = changes.stable_digest(value), True
        self.bindings[key] = Binding(key, original, copy.handle, copy.needs, is_pushed=True)
        self._unvisited.append(copy.needs)

    def _refuse_unseen_assignments(self) -> None:
        """Only an attribute's name is known, so any update of that name counts for a class."""
        updated = self._record.updated_attributes
        updated.update(*(names.updated_attributes for names in self._code))
        for binding in self._read:
            if binding.is_updated and _is_doubtful(binding):
                name = binding.key[1]
                raise _unseen(f"the global {name!r}", binding, f"{name}=...")
        for cls in self.classes if updated else ():
            for name in updated & vars(cls).keys():
                attribute, title = self.bindings.get((lasting.class_scope(cls), name)), cls.__name__
                if attribute and _is_doubtful(attribute) and any(name in n.all for n in self._code):
                    raise _unseen(f"{title}.{name}", attribute, f"{title}={title}")


def _is_doubtful(binding: Binding) -> bool:
    value = binding.original.value
    is_ranks_own = binding.is_reassigned and not binding.is_pushed
    return is_ranks_own and value is not None and is_constant(value)


def _unseen(title: str, binding: Binding, arguments: str) -> UnknowableError:
    return UnknowableError(
        f"the ranks have updated {title}, which is {binding.original.value!r:.40} here, and "
        "nothing would show if you had assigned that again; set its first value with "
        f"ranks.push({arguments}), and the ranks keep it until you push another"
    )


def _title(key: Key) -> str:
    return f"the {'class attribute' if key[0][0] == CLASS else 'global'} {key[1]!r}"


def _is_imported(key: Key, value: Any) -> bool:
    """Whether a test module has taken the object from another module, under the same name."""
    (_, own), name = key
    return any(
        modules.attributes_of(module).get(name) is value
        for other, module in sys.modules.copy().items()
        if other != own
    )
