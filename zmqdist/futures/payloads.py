"""Pickles a task as it is at the call, and stores its arrays until a worker has run it."""

from __future__ import annotations

import functools
import operator
import pickle
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import xxhash

from shm.pool import HeldLoan, Lender
from zmqdist.futures.worker import is_worker_loading
from zmqdist.launcher import inheritance
from zmqdist.launcher.inheritance import Descriptors, HasDescriptor
from zmqdist.serialization.copies import Delivery, constant_parts, is_constant
from zmqdist.serialization.lasting import Needs, TaskPacker
from zmqdist.serialization.modules import attributes_of
from zmqdist.serialization.pickling import array_reducers
from zmqdist.serialization.sent_globals import Context, SentGlobals
from zmqdist.transports.tuning import LOAN_FROM, OUT_OF_BAND_FROM, STREAM_ALWAYS_FROM

_LOANS_FOR_THE_QUEUE = 32  # each takes a descriptor; later tasks wait in private memory
_LOANS_FOR_A_WORKER = 4
_SAMPLES = 256


class Stored:
    """A copy of some buffers: in a loan if they are large and there is room, or else private."""

    def __init__(self, buffers: list[memoryview], lender: Lender, is_reused: bool) -> None:
        self.size = sum(map(len, buffers))
        self.is_reused = is_reused
        """Several tasks or workers read it, so each gets it copy-on-write."""
        self.is_given = False
        """Its one task may be writing to it."""
        has_room = self.size >= LOAN_FROM and lender.outstanding() < _LOANS_FOR_THE_QUEUE
        self.loan: HeldLoan | None = lender.hold(buffers) if has_room else None
        self.copies = [] if self.loan else [pickle.PickleBuffer(bytes(each)) for each in buffers]
        self._digest: int | None = None

    def move_to_loan(self, lender: Lender) -> None:
        if not self.loan and self.size >= LOAN_FROM:
            self.loan = lender.hold([copy.raw() for copy in self.copies])
            self.copies = [] if self.loan else self.copies

    def digest(self) -> int:
        """Of its only buffer."""
        if self._digest is None:
            copies, loan = self.copies, self.loan
            self._digest = xxhash.xxh3_128_intdigest(loan.buffers()[0] if loan else copies[0].raw())
        return self._digest


class Payload(NamedTuple):
    stream: bytes | None
    """None if it is long, and so the last of the stored buffers."""
    stored: list[Stored]
    descriptors: Descriptors


Store = Callable[[list[memoryview]], list[Stored]]


class Packer:
    """For one pool. Thread-safe."""

    def __init__(self, workers: int, maps_files: bool) -> None:
        self._by_reference = inheritance.inherited if maps_files else _inherited_or_copied
        self.sent = SentGlobals(inheritance.by_reference, strict=False)
        self.lender = Lender(
            STREAM_ALWAYS_FROM, _LOANS_FOR_THE_QUEUE + _LOANS_FOR_A_WORKER * workers
        )
        self.giving = threading.RLock()
        """Guards each `Stored`'s two flags."""
        self.deliveries: weakref.WeakKeyDictionary[Delivery, Payload] = weakref.WeakKeyDictionary()
        self._providing = threading.RLock()
        self._idle: list[TaskPacker] = []
        self._latest: tuple[list[Any], tuple[Payload, Needs] | None] = [], None

    def pack(self, value: object, store: Store) -> tuple[Payload, Needs]:
        try:
            packer = self._idle.pop()
        except IndexError:
            packer = self.sent.packer(self._by_reference, OUT_OF_BAND_FROM)
        with Descriptors() as descriptors:
            stream, buffers = packer.pack(value)
        needs = packer.needs
        packer.reset()
        self._idle.append(packer)
        if len(stream) >= LOAN_FROM:
            return Payload(None, store([*buffers, memoryview(stream)]), descriptors), needs
        return Payload(stream, store(buffers) if buffers else [], descriptors), needs

    def pack_if_stateless(self, function: Any) -> tuple[Payload, Needs] | None:
        """For a function whose pickle holds nothing that a call could change."""
        if (parts := _parts_if_stateless(function)) is None:
            return None
        earlier, packed = self._latest
        if len(parts) != len(earlier) or not all(map(operator.is_, parts, earlier)):
            packed = self.pack(function, self.store_for_many)
            if packed[0].stored:  # a long constant, which should not be kept
                return None
            self._latest = parts, packed
        return packed

    def provide(self, needs: Needs) -> Context:
        """Copy the globals that a pickle needs, as they are now."""
        if is_worker_loading():
            _refuse_if_importing(needs.modules)
        with self._providing:
            try:
                with Descriptors() as descriptors:
                    context, delivery = self.sent.provide(needs)
                if delivery:
                    (stream, buffers), delivery.packed = delivery.packed, (b"", [])
                    stored = self.store_for_many([*buffers, memoryview(stream)])
                    self.deliveries[delivery] = Payload(None, stored, descriptors)
            except BaseException:
                self.sent.forget(lambda delivery: delivery not in self.deliveries)
                raise
            return context

    def close(self) -> None:
        self.deliveries.clear()
        self.lender.close()

    def store_for_one(self, buffers: list[memoryview]) -> list[Stored]:
        return [Stored(buffers, self.lender, is_reused=False)]

    def store_for_many(self, buffers: list[memoryview]) -> list[Stored]:
        return [Stored(buffers, self.lender, is_reused=True)]


def _inherited_or_copied(value: Any) -> Callable[[], Any] | None:
    """A file that is only read could be replaced before the task runs, so its array is copied."""
    if type(value).__name__ in ("ndarray", "memmap") and (np := sys.modules.get("numpy")):
        owner = _owner_of(value)
        if isinstance(owner, np.memmap) and owner.mode == "r":
            return lambda: array_reducers().reduce_array(np.asarray(value))
    return inheritance.inherited(value)


def _refuse_if_importing(modules: set[str]) -> None:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_locals is frame.f_globals and (name := frame.f_globals["__name__"]) in modules:
            raise RuntimeError(
                f"importing {name} runs its own functions in a pool, whose workers must import it "
                "too; move that code into a function"
            )


def _parts_if_stateless(function: Any) -> list[Any] | None:
    """Its pickle stays the same for as long as these do."""
    if type(function) is functools.partial:
        inner, arguments = _parts_if_stateless(function.func), function.keywords.copy()
        if inner is None or not all(map(is_constant, (*function.args, *arguments.values()))):
            return None
        return [*inner, function.args, *arguments, *arguments.values()]
    if (parts := constant_parts(function)) is None:
        return None
    module = sys.modules.get(getattr(function, "__module__", ""))
    names = getattr(function, "__globals__", None) or attributes_of(module)
    return [function, names.get(getattr(function, "__name__", "")) is function, *parts]


class _Seen(NamedTuple):
    stored: weakref.ref[Stored]
    address: int
    owner: Callable[[], object]


class Deduplicator:
    """Stores an array only once, however many tasks of one `map` it is passed to."""

    def __init__(self, packer: Packer) -> None:
        self.may_have_changed = False
        """The program's own code has run since the first buffer was stored."""
        self._packer = packer
        self._seen: dict[tuple[int, int], _Seen] = {}
        """By length, and a hash of a few samples."""

    def store(self, buffers: list[memoryview]) -> list[Stored]:
        return list(map(self._store, buffers))

    def _store(self, buffer: memoryview) -> Stored:
        address, owner = _place_of(buffer)
        samples = buffer[:: len(buffer) // _SAMPLES | 1].tobytes()
        key, table = (len(buffer), hash(samples)), self._seen
        if (seen := table.get(key)) and (stored := seen.stored()) and not stored.is_given:
            is_same = owner is not None and seen.owner() is owner and seen.address == address
            if (
                is_same and not self.may_have_changed
            ) or stored.digest() == xxhash.xxh3_128_intdigest(buffer):
                with self._packer.giving:
                    if not stored.is_given:
                        stored.is_reused = True
                        return stored
        stored = Stored([buffer], self._packer.lender, is_reused=False)
        table[key] = _Seen(
            weakref.ref(stored, lambda _: table.pop(key, None)),
            address,
            (lambda: None) if owner is None else weakref.ref(owner),
        )
        return stored


def _place_of(buffer: memoryview) -> tuple[int, object]:
    """Its address, and the array that keeps its memory in use, if that is known."""
    import numpy as np

    owner = _owner_of(buffer.obj) if isinstance(buffer.obj, np.ndarray) else None
    return np.frombuffer(buffer, np.uint8).__array_interface__["data"][0], owner


def _owner_of(array: Any) -> Any:
    while isinstance(getattr(array, "base", None), sys.modules["numpy"].ndarray):
        array = array.base
    return array


class Envelope:
    """Turns the payloads of one batch into parts of its message, and collects their descriptors."""

    def __init__(self, packer: Packer) -> None:
        self.descriptors = Descriptors()
        self._packer = packer
        self._indices: dict[int, int] = {}

    def enclose(self, payload: Payload) -> list[Any]:
        """A `messages.Pickled`."""
        parts = list(map(self._part, payload.stored))
        return [payload.stream, parts, list(map(self._index, payload.descriptors.files))]

    def _part(self, stored: Stored) -> Any:
        stored.move_to_loan(self._packer.lender)
        if not (held := stored.loan):
            return stored.copies
        with self._packer.giving:
            stored.is_given = not stored.is_reused
        return *held.loan, self._index(held), stored.is_reused

    def _index(self, file: HasDescriptor) -> int:
        if (fd := file.fileno()) not in self._indices:
            self._indices[fd] = self.descriptors.add(file)
        return self._indices[fd]
