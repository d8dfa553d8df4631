"""Finds out whether a collective would write to memory that another rank uses in the same call.

That can happen only in a shared mapping, such as an array from `shared_empty`. The engine notices
an output in one, and the ranks then compare where their arrays lie in the mapped files.
"""

from __future__ import annotations

import contextlib
import functools
import types
import weakref
from typing import Any, NamedTuple

import msgspec
import numpy as np

from shm.core import may_be_shared
from shm.requests import Collective
from zmqdist.base.arrays import Array, as_array, is_tensor

_BASE_ADDRESS = 4096  # numpy takes an address of 0 to mean that it should allocate


class Place(NamedTuple):
    """Where one array's elements lie in a file."""

    file: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    item_size: int
    is_output: bool

    def span(self) -> tuple[int, int]:
        reaches = [(n - 1) * step for n, step in zip(self.shape, self.strides, strict=True)]
        start = self.offset + sum(reach for reach in reaches if reach < 0)
        return start, start + sum(map(abs, reaches)) + self.item_size

    def stand_in(self) -> Array:
        """An array with the same layout, and no memory behind it."""
        interface = {
            "version": 3,
            "data": (_BASE_ADDRESS + self.offset, True),
            "typestr": f"|V{self.item_size}",
            "shape": self.shape,
            "strides": self.strides,
        }
        return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def places_of(call: Collective, writes: bool) -> bytes:
    """This rank's arrays in shared mappings. Its first argument is an output if it `writes`."""
    places = []
    for argument, is_output in zip(call.arguments, (writes, False), strict=True):
        for value in argument if type(argument) is tuple else [argument]:
            if value is None or not may_be_shared(value, array := as_array(value, "an array")):
                continue
            address = array.__array_interface__["data"][0]
            if (mapping := _mapping_of(value, address)).file:
                layout = array.shape, array.strides, array.itemsize
                places.append(Place(mapping.file, address - mapping.origin, *layout, is_output))
    return msgspec.msgpack.encode(places)


@functools.lru_cache(maxsize=64)
def find_overlap(descriptions: tuple[bytes, ...]) -> tuple[int, int] | None:
    """Two group ranks whose arrays overlap, given each rank's `places_of`."""
    places = [
        (place.file, *place.span(), rank, place)
        for rank, description in enumerate(descriptions)
        for place in msgspec.msgpack.decode(description, type=list[Place])
    ]
    reaching: list[tuple[str, int, int, int, Place]] = []
    for entry in sorted(places):
        file, start, _, rank, place = entry
        reaching = [each for each in reaching if each[0] == file and each[2] > start]
        for *_, other_rank, other in reaching:
            may_clash = rank != other_rank and (place.is_output or other.is_output)
            if may_clash and np.shares_memory(place.stand_in(), other.stand_in()):
                return rank, other_rank
        reaching.append(entry)
    return None


class _Mapping(NamedTuple):
    addresses: range
    file: str
    """Its device and inode; empty if the mapping is private."""
    origin: int
    """The address of the file's byte 0."""


_mappings: weakref.WeakKeyDictionary[Any, _Mapping] = weakref.WeakKeyDictionary()


def _mapping_of(value: Any, address: int) -> _Mapping:
    """Looking one up takes a millisecond, so it is remembered while the memory's owner lives."""
    while isinstance(value, np.ndarray | memoryview):
        value = value.obj if isinstance(value, memoryview) else value.base
    owner = value.untyped_storage() if is_tensor(value) else value
    with contextlib.suppress(KeyError, TypeError):  # not every owner can be a weak key
        if address in _mappings[owner].addresses:
            return _mappings[owner]
    mapping = _look_up(address)
    with contextlib.suppress(TypeError):
        _mappings[owner] = mapping
    return mapping


def _look_up(address: int) -> _Mapping:
    with open("/proc/self/maps", "rb") as maps:
        for span, permissions, offset, device, inode, *_ in map(bytes.split, maps):
            addresses = range(*(int(each, 16) for each in span.split(b"-")))
            if address in addresses:
                file = (device + b" " + inode).decode() if permissions.endswith(b"s") else ""
                return _Mapping(addresses, file, addresses.start - int(offset, 16))
    return _Mapping(range(0), "", 0)
