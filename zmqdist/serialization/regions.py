"""Shared memory whose arrays reach a launched process by reference, and not as copies."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from shm.core import Mapping
from zmqdist.base.arrays import Array
from zmqdist.host.descriptors import Descriptor
from zmqdist.serialization import arrays


class Region:
    """A mapped segment, which stays open so that its descriptor can be passed on.

    launcher/inheritance.py pickles it, and it is unpickled as its `Mapping`.
    """

    def __init__(self, file: Descriptor, memory: Any, writable: bool) -> None:
        self.fileno, self.writable = file.fileno, writable
        whole = np.frombuffer(memory, np.uint8)
        self.start = _address_of(whole)
        self.end = self.start + len(whole)


_regions: weakref.WeakKeyDictionary[Mapping, Region] = weakref.WeakKeyDictionary()
_by_file: weakref.WeakValueDictionary[tuple[int, int], Mapping] = weakref.WeakValueDictionary()


def map_region(fd: int, writable: bool) -> Mapping:
    """This process's one mapping of the open segment. The descriptor stays the caller's."""
    status = os.fstat(fd)
    if (memory := _by_file.get(file := (status.st_dev, status.st_ino))) is None:
        memory = _by_file[file] = Mapping(fd, status.st_size, writable=writable)
        _regions[memory] = Region(Descriptor(os.dup(fd)), memory, writable)
    return memory


def mappings(fds: Sequence[int] | None = None) -> list[Mapping]:
    """All of this process's, or those of the given files."""
    if fds is None:
        return list(_regions)
    files = ((status.st_dev, status.st_ino) for status in map(os.fstat, fds))
    return [memory for memory in map(_by_file.get, files) if memory is not None]


def reduce_if_shared(value: Any) -> Any:
    """For an array, a tensor or an Arrow buffer. None unless its memory is in a region."""
    if not _regions:
        return None
    if type(value) is np.ndarray:
        return _reduce_array(value)
    if arrays.is_plain_tensor(value):
        return _reduce_tensor(value)
    reduced = reduce_arrow_buffer(value)
    return reduced if reduced and _reduce_array(*reduced[1]) else None


def reduce_arrow_buffer(value: Any) -> Any:
    """As a numpy array. None for anything else."""
    pyarrow = sys.modules.get("pyarrow")
    if pyarrow and isinstance(value, pyarrow.Buffer) and value.is_cpu and value.size:
        return _arrow_buffer, (np.frombuffer(value, np.uint8),)
    return None


def _arrow_buffer(array: Array) -> Any:
    import pyarrow

    return pyarrow.py_buffer(array)


def _address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def _region_at(address: int) -> Region | None:
    return next(
        (each for each in list(_regions.values()) if each.start <= address < each.end), None
    )


def _reduce_array(array: Array) -> Any:
    if array.base is None or not (region := _region_at(address := _address_of(array))):
        return None
    place = array.shape, array.dtype, region, address - region.start, array.strides
    return _array, (place, array.flags.writeable)


def _array(place: tuple[Any, ...], writable: bool) -> Array:
    array: Array = np.ndarray(*place)
    array.flags.writeable = writable
    return array


def _reduce_tensor(tensor: Any) -> Any:
    region = _region_at(tensor.data_ptr())
    if not (region and region.writable) or tensor.is_conj() or tensor.is_neg():
        return None
    storage = tensor.untyped_storage()
    memory = (storage.nbytes(),), np.uint8, region, storage.data_ptr() - region.start
    return arrays.reduce_on_storage(tensor, _Storage(memory))


class _Storage:
    def __init__(self, place: tuple[Any, ...]) -> None:
        self._place = place

    def __reduce__(self) -> Any:
        return _storage, (self._place,)


def _storage(place: tuple[Any, ...]) -> Any:
    import torch

    return torch.from_numpy(_array(place, True)).untyped_storage()
