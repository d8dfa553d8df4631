"""Pickles an array as a view of the memory that it shares with other arrays, or with a file."""

from __future__ import annotations

import mmap
import os
import pickle
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from zmqdist.base.arrays import Array, bytes_of, is_tensor
from zmqdist.serialization import arrays, regions
from zmqdist.serialization.definitions import STRANGER
from zmqdist.serialization.pickling import pack

_owners: weakref.WeakKeyDictionary[Any, Array | None] = weakref.WeakKeyDictionary()
"""For the storage of a tensor that may have come from `torch.from_numpy`: the array."""


def reduce_if_mapped(array: Any) -> Any:
    """An array in a region or an `np.memmap` travels as its file, so that writes reach that."""
    if reduced := regions.reduce_if_shared(array):
        return reduced
    base: Any = _base_of(array) if isinstance(array, np.ndarray) else None
    if not isinstance(base, np.memmap) or not isinstance(base.base, mmap.mmap) or base.mode == "c":
        return None
    if not (base.filename and os.path.exists(base.filename)):
        if base.mode == "r":
            return None
        raise pickle.PicklingError(
            "a writable np.memmap needs a file with a name, or its writes would be lost; "
            "pass np.array(x) to send a copy"
        )
    if base is not array:
        return _reduce_view(array, base)
    mode, order = "r" if base.mode == "r" else "r+", "F" if base.flags.fnc else "C"
    return np.memmap, (os.fspath(base.filename), base.dtype, mode, base.offset, base.shape, order)


def is_in_region(table: Any) -> bool:
    """Whether any of its arrays would travel by reference."""
    found: list[Any] = []
    if regions.mappings():
        pack(table, STRANGER, lambda value: found.append(regions.reduce_if_shared(value)))
    return any(found)


def reduce_as_view(value: Any, neighbours: Callable[[], Iterable[Any]]) -> Any:
    """For a global. All of the memory travels, since another global may be another part of it.

    A tensor does not say which array it was made from, so that is looked for among `neighbours`.
    """
    if arrays.is_plain_tensor(value):
        return _reduce_tensor(value)
    torch = sys.modules.get("torch")
    if torch and type(value) is torch.UntypedStorage and value.device.type == "cpu":
        if (owner := _owner_of(value, neighbours)) is not None:
            return _storage_in, (owner, value.data_ptr() - _address_of(owner), value.nbytes())
        return _storage_of, (_Whole(torch.empty(0, dtype=torch.uint8, device="cpu").set_(value)),)
    if type(value) is np.ndarray and value.size and not value.dtype.hasobject:
        base = _base_of(value)
        tensor: Any = base.base
        if arrays.is_plain_tensor(tensor):
            storage = tensor.untyped_storage()
            place = _address_of(value) - storage.data_ptr(), value.shape, value.strides
            return _view_of_storage, (storage, *place, value.dtype)
        if base is not value and type(base) is np.ndarray and base.flags.forc:
            return _reduce_view(value, base)
    return None


def _base_of(array: Array) -> Array:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def _owner_of(storage: Any, neighbours: Callable[[], Iterable[Any]]) -> Array | None:
    """The answer is kept, so that a fingerprint does not change when the array loses its name."""
    if storage.resizable():  # then torch has allocated it
        return None
    if storage not in _owners:
        start, end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
        bases = (_base_of(each) for each in neighbours() if type(each) is np.ndarray)
        owners = (
            base
            for base in bases
            if type(base) is np.ndarray and base.flags.forc and not is_tensor(base.base)
            if _address_of(base) <= start < end <= _address_of(base) + base.nbytes
        )
        _owners[storage] = next(owners, None)
    return _owners[storage]


def _storage_in(owner: Array, offset: int, size: int) -> Any:
    import torch

    return torch.from_numpy(bytes_of(owner.ravel("K"))[offset : offset + size]).untyped_storage()


def _view_of_storage(storage: Any, *place: Any) -> Any:
    import torch

    whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
    return _view(np.ndarray, whole, *place)


def _reduce_view(array: Array, base: Array) -> Any:
    offset = _address_of(array) - _address_of(base)
    kind = np.memmap if isinstance(array, np.memmap) else np.ndarray
    return _view, (kind, base, offset, array.shape, array.strides, array.dtype)


def _view(kind: Any, base: Array, offset: int, shape: Any, strides: Any, dtype: Any) -> Any:
    view = np.ndarray.__new__(kind, shape, dtype, bytes_of(base.ravel("K")), offset, strides)
    if kind is np.memmap:
        view.__array_finalize__(base)  # which gives it the file's name and mode
    return view


class _Whole:
    """A tensor that is pickled with its own elements."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __reduce__(self) -> Any:
        return arrays.reduce_tensor(self._tensor)


def _storage_of(tensor: Any) -> Any:
    return tensor.untyped_storage()


def _reduce_tensor(tensor: Any) -> Any:
    if tensor.is_conj() or tensor.is_neg() or not tensor.data_ptr():
        return None
    return arrays.reduce_on_storage(tensor, tensor.untyped_storage())
