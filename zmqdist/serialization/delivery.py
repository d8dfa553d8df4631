"""Pickles the new copies of one task together. kept_globals.py loads the result."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from zmqdist.serialization import caches, definitions, lasting
from zmqdist.serialization.changes import Changes
from zmqdist.serialization.copies import Binding, Copy, Delivery, Handle, Record
from zmqdist.serialization.kept_globals import CLASS, IMPORTED
from zmqdist.serialization.values import can_be_shared


def deliver(
    record: Record, changes: Changes, classes: dict[type, Copy], bindings: Iterable[Binding]
) -> list[Handle]:
    """Returns the handles of the copies and of the new `classes`, which now have their delivery.

    That is several pickles with one memo: the names that its functions set, then each value that
    belongs to a module with its table, then all values, and then the other tables. The values of
    modules come first because the receiver may put its own objects in their place.
    """
    scans = changes.new_copies
    copies = {copy.handle: copy for copy in (*classes.values(), *scans)}
    new = [binding for binding in bindings if binding.handle in copies]
    imported = [binding for binding in new if binding.key[0][0] == IMPORTED]
    imported.sort(key=lambda binding: len(scans[copies[binding.handle]].objects))  # parts first
    objects = {key: each for scan in scans.values() for key, each in scan.objects.items()}
    places = changes.places_of({k: v for k, v in objects.items() if k not in changes.apart})

    kind = lasting.ReferringDeliveryPacker if places or imported else lasting.DeliveryPacker
    packer = kind(record.scopes, record.by_reference)
    packer.places = places
    packer.classes = {cls: copy.handle.serial for cls, copy in classes.items()}
    packer.values = {
        binding.key: copies[binding.handle].value
        for binding in new
        if binding.key[0][0] not in (CLASS, IMPORTED)
    }
    tables: dict[int, list[Any]] = {}

    def pack_values(some: list[Copy]) -> None:
        packer.pack([copy.value for copy in some])
        # An object that only one of the two picklers has met was made for the occasion.
        sent = packer.objects().keys() | places.keys()
        for copy in some:
            met = scans[copy].objects if copy in scans else {}
            copy.objects = {k: v for k, v in met.items() if k in sent and can_be_shared(v)}
            copy.empty_caches = caches.empty_entries(copy.objects.values())
            tables[copy.handle.serial] = [copy.value, *copy.objects.values()]

    packer.pack((list(packer.values), len(imported)))
    for binding in imported:
        copy, serial = copies[binding.handle], binding.handle.serial
        pack_values([copy])
        origin = id(copy.value) if binding.original is copy else None
        is_pushed = binding.is_pushed or copy.is_pushed
        packer.pack((binding.key, serial, tables.pop(serial), origin, is_pushed))
        places.update(copy.places())
    done = {binding.handle for binding in imported}
    pack_values([copy for handle, copy in copies.items() if handle not in done])
    identities = [
        (definitions.identity_of(value), value)
        for value in (copy.value for copy in copies.values())
        if isinstance(value, definitions.KINDS) and not definitions.is_importable(value)
        if not isinstance(value, type) or value in classes or value in record.classes
    ]
    packed = packer.pack((tables, identities))

    earlier = [record.classes[cls].handle for cls in packer.needs.classes if cls in record.classes]
    serials = [handle.serial for handle in copies]
    delivery = Delivery(packed, serials, [*changes.referred_to, *earlier])
    for handle in copies:
        handle.delivery = delivery
    return list(copies)
