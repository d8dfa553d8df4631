"""The program's side of the globals that its ranks, or its pool's workers, have copies of.

The rule: a global is copied when a function first uses it, a process keeps its copy with what it
has done to it, and the copy is replaced when the program has changed the original. A class's
attributes count as globals. An object that several globals share is sent once, and the later
copies refer to it, so it is shared there too.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from zmqdist.serialization import definitions, holders, kept_globals, lasting
from zmqdist.serialization.copies import MISSING, Binding, Delivery, Handle, Record
from zmqdist.serialization.held_code import Held
from zmqdist.serialization.kept_globals import CLASS, MAIN, MODULE, Key, Update
from zmqdist.serialization.lasting import ByReference
from zmqdist.serialization.modules import Modules, ModuleWatch
from zmqdist.serialization.pickling import Packed
from zmqdist.serialization.plan import Plan

_MOST_LOCAL_CLASSES = 256  # nothing shows when the program has dropped one of those


class Context(NamedTuple):
    """What a process must have for one task. While this lives, none of it is dropped."""

    modules: Modules
    imports: list[str]
    bindings: list[Binding]
    handles: list[Handle]


class SentGlobals:
    """For one thread at a time. The arguments are those of `Record`."""

    def __init__(self, by_reference: ByReference, strict: bool) -> None:
        self.alive: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """The handles and bindings that the other processes must keep, by serial number."""
        self._record = Record(by_reference, strict)
        self._modules = ModuleWatch()
        self._modules.current(())
        self._packer: lasting.TaskPacker | None = None
        self._held: list[Held] = []

    def key(self, namespace: dict[str, Any], name: str) -> Key:
        return self._record.scopes.of_namespace(namespace), name

    def packer(self, by_reference: ByReference, out_of_band_from: int) -> lasting.TaskPacker:
        """One for tasks. Pass its `needs` to `provide`."""
        return lasting.TaskPacker(self._record.scopes, by_reference, out_of_band_from)

    def provide(self, needs: lasting.Needs) -> tuple[Context, Delivery | None]:
        """Make the copies that a pickle relies on. The delivery holds those that are new."""
        plan, record = Plan(self._record), self._record
        plan.include(needs)
        # These processes do not say what they hold, and may have made instances of any class.
        if others := [
            c for c in record.classes if c not in plan.classes and record.scopes.key_of(c)
        ]:
            plan.include_held([Held([], list(map(definitions.identity_of, others)))])
        plan.commit()
        return self._conclude(plan), plan.new_handles[0].delivery if plan.new_handles else None

    def pack(
        self, task: object, pushed: Mapping[Key, Any], has_lasting_objects: bool
    ) -> tuple[Packed, Context]:
        """Both steps at once. An object in the task that a global's copy holds is that global's.

        `pushed` are values to send now, whatever the program's own are. With `has_lasting_objects`,
        the task counts as a use of the globals whose objects are in it.
        """
        record, plan = self._record, Plan(self._record)
        packer, self._packer = self._packer, None
        packer = packer or lasting.TaskPacker(record.scopes, record.by_reference)
        packed = packer.pack(task)
        objects = packer.objects()
        if pushed:
            plan.push(pushed)
        if has_lasting_objects:
            tests = [scope for scope, _ in packer.needs.functions if scope[0] == MODULE]
            plan.include_arguments(objects, dict.fromkeys([(MAIN, ""), *tests]))
        plan.include(packer.needs)
        if not pushed:
            plan.include_held(self._held)
        plan.commit()
        if places := plan.changes.places_of(objects):
            referring = lasting.ReferringTaskPacker(record.scopes, record.by_reference)
            referring.places = places
            packed = referring.pack(task)
        packer.reset()
        self._packer = packer
        return packed, self._conclude(plan)

    def note_reports(self, reports: list[tuple[list[int], Held]]) -> None:
        """What `kept_globals.after_task` has last returned in each process."""
        self._held = []
        for reassigned, held in reports:
            for binding in filter(None, map(self.alive.get, reassigned)):
                binding.is_reassigned = True
            if held not in self._held:
                self._held.append(held)

    def release(self, deliveries: list[Delivery]) -> None:
        """Every process that will ever need these has loaded them."""
        for handle in (self.alive.get(s) for delivery in deliveries for s in delivery.serials):
            if handle:
                handle.delivery = None

    def forget(self, is_lost: Callable[[Delivery], bool]) -> None:
        """All that is in such deliveries is sent again, unless they have been released."""
        record = self._record

        def is_kept(handle: Handle) -> bool:
            return not (handle.delivery and is_lost(handle.delivery))

        record.attributes.clear()
        record.bindings = {k: b for k, b in record.bindings.items() if is_kept(b.handle)}
        record.copies = {k: c for k, c in record.copies.items() if is_kept(c.handle)}
        for cls in [cls for cls, copy in record.classes.items() if not is_kept(copy.handle)]:
            self._forget_class(cls)

    def _conclude(self, plan: Plan) -> Context:
        self._sweep(plan)
        bindings = list(filter(None, plan.bindings.values()))
        handles = [binding.handle for binding in bindings]
        handles += [*(copy.handle for copy in plan.classes.values()), *plan.changes.referred_to]
        return Context(self._modules.current(plan.modules), list(plan.imports), bindings, handles)

    def _sweep(self, plan: Plan) -> None:
        """Take note of what is new, and let go of what the program has dropped."""
        record, names = self._record, self._record.scopes.names
        for handle in plan.new_handles:
            self.alive[handle.serial] = handle
        for binding in plan.new_bindings:
            self.alive[binding.serial] = binding
        for key, binding in list(record.bindings.items()):
            if names[key[0]].get(key[1], MISSING) is not binding.original.value:
                del record.bindings[key]
                if key[0][0] == CLASS:
                    record.attributes.clear()
        if unbound := record.copies.keys() - {
            id(b.original.value) for b in record.bindings.values()
        }:
            for namespace in names.values():
                unbound.difference_update(map(id, list(namespace.values())))
            for scope, name in set(filter(None, (record.copies[key].holder for key in unbound))):
                unbound.difference_update(map(id, holders.parts_of(names[scope].get(name))))
            for identity in unbound:
                del record.copies[identity]
        # A process keeps an old class by itself for as long as it has instances.
        idle = (
            cls for cls in record.classes if cls not in plan.classes or cls in plan.held_classes
        )
        if unused := [cls for cls in idle if not record.scopes.key_of(cls)]:
            used = {
                cls
                for (scope, _), binding in record.bindings.items()
                for cls in binding.needs.classes
                if scope != lasting.class_scope(cls)
            }
            local = [cls for cls in unused if "<locals>" in cls.__qualname__]
            for cls in set(unused) - used - set(local[-_MOST_LOCAL_CLASSES:]):
                self._forget_class(cls)

    def _forget_class(self, cls: type) -> None:
        record, scope = self._record, lasting.class_scope(cls)
        del record.classes[cls], record.scopes.names[scope]
        record.attributes.pop(cls, None)
        record.bindings = {key: each for key, each in record.bindings.items() if key[0] != scope}


class Holdings:
    """What one process has been sent, or several that get the same tasks."""

    def __init__(self, sent: SentGlobals) -> None:
        self.modules: Modules | None = None
        self._alive = sent.alive
        self._serials: set[int] = set()
        self._last_bound: list[int] = []

    def news(self, context: Context) -> tuple[Update, list[Delivery]]:
        """What it lacks for a task. From now on it counts as having that."""
        deliveries, wanted = [], [handle for handle in context.handles if handle.delivery]
        while wanted:
            if (handle := wanted.pop()).serial not in self._serials and handle.delivery:
                deliveries.append(handle.delivery)
                self._serials.update(handle.delivery.serials)
                wanted += handle.delivery.requires
        deliveries.sort(key=lambda delivery: max(delivery.serials))
        loading = {serial for delivery in deliveries for serial in delivery.serials}
        dropped = [s for s in self._serials if s not in self._alive and s not in loading]
        self._serials.difference_update(dropped)
        modules = None if context.modules is self.modules else context.modules
        self.modules = context.modules
        bindings, bound = [], [binding.serial for binding in context.bindings]
        if modules or deliveries or dropped or bound != self._last_bound:
            bindings = [(b.key, b.serial, b.handle.serial) for b in context.bindings]
            self._serials.update(bound)
            self._last_bound = bound
        return kept_globals.Update(modules, context.imports, dropped, bindings), deliveries
