"""Pickles numpy arrays and torch tensors so that their elements are one contiguous buffer."""

import ctypes
import math
import pickle
import sys
from typing import Any

import numpy as np

from shm.core import move_memory
from zmqdist.base.arrays import Array, as_array, bytes_of, contiguous, is_tensor
from zmqdist.base.tracers import active_tracer, untraceable
from zmqdist.transports.tuning import MOVE_TENSOR_FROM, OUT_OF_BAND_FROM


def is_plain_tensor(value: Any) -> bool:
    if not is_tensor(value):
        return False
    torch = sys.modules["torch"]
    dense = value.layout is torch.strided and not (value.is_quantized or value.is_nested)
    return type(value) in (torch.Tensor, torch.nn.Parameter) and dense and value.is_cpu


def reduce(value: Any) -> Any:
    """As `Pickler.reducer_override`, for what may be an array or a tensor."""
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return reduce_array(value)
    if isinstance(value, np.ndarray):
        return _reduce_subclass(value)
    if not is_plain_tensor(value):
        return NotImplemented
    if tracer := active_tracer():
        raise untraceable(tracer, "the sending of a tensor", "make the call outside the trace")
    return reduce_tensor(value)


def _reduce_subclass(array: Any) -> Any:
    """numpy's own subclasses travel as plain arrays do, which may be by reference."""
    if type(array) in (np.recarray, np.matrix):
        return np.ndarray.view, (np.asarray(array), type(array))
    if type(array) is getattr(sys.modules.get("numpy.ma"), "MaskedArray", None):
        return _masked, (array.data, np.ma.getmask(array), array.fill_value, array.hardmask)
    return NotImplemented


def _masked(data: Array, mask: Any, fill_value: Any, is_hard: bool) -> Any:
    mask = mask if mask.ndim or mask else np.ma.nomask
    return np.ma.MaskedArray(data, mask, fill_value=fill_value, hard_mask=is_hard)


def _elements(array: Array) -> pickle.PickleBuffer:
    """The buffer wraps an array. One that wraps a memoryview crashes Python's garbage collector if
    the two end up in the same reference cycle."""
    elements: Any = bytes_of(contiguous(array))
    return pickle.PickleBuffer(elements)


def reduce_array(array: Array) -> tuple[Any, ...]:
    fortran = array.flags.f_contiguous and not array.flags.c_contiguous
    stored = array.T if fortran else array
    dtype = array.dtype.str if array.dtype.isbuiltin == 1 else array.dtype
    return _rebuild_array, (_elements(stored), dtype, stored.shape, fortran)


def _own_bytes(buffer: Any) -> Array:
    if isinstance(buffer, memoryview) and buffer.readonly:
        # Pickle marks it so because the sender's array was read-only, but the memory is ours.
        whole = memoryview(buffer.obj)
        buffer = whole if whole.nbytes == buffer.nbytes else buffer
    array = np.frombuffer(buffer, np.uint8)
    return array if array.flags.writeable else array.copy()


def _rebuild_array(buffer: Any, dtype: Any, shape: tuple[int, ...], fortran: bool) -> Array:
    array: Array = np.ndarray(shape, dtype, _own_bytes(buffer))
    array = contiguous(array)
    return array.T if fortran else array


def reduce_tensor(tensor: Any) -> tuple[Any, ...]:
    """torch itself would send the whole storage behind a slice. Here only its gaps are dropped."""
    shape = tuple(tensor.shape)
    strides = tensor.stride() if tensor.is_contiguous() else _without_gaps(shape, tensor.stride())
    is_parameter = type(tensor) is not sys.modules["torch"].Tensor
    facts = (tensor.dtype, shape, strides, tensor.requires_grad, is_parameter)
    elements = _bytes_if_small(tensor) or _elements(_in_memory_order(tensor, strides))
    return _rebuild_tensor, (elements, *facts), vars(tensor) or None, None, None, _set_attributes


def _bytes_if_small(tensor: Any) -> bytes | None:
    """Copying a small tensor's memory takes less time than making an array for it."""
    size = tensor.nbytes
    if (
        size >= OUT_OF_BAND_FROM
        or not tensor.is_contiguous()
        or tensor.is_conj()
        or tensor.is_neg()
    ):
        return None
    address = tensor.data_ptr()
    has_memory = address > tensor.storage_offset() * tensor.itemsize  # its storage is not at null
    return ctypes.string_at(address, size) if has_memory else None


def _without_gaps(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    """Strides with the axes in the same order. An expanded axis, whose stride is 0, goes first."""
    dense, step = list(strides), 1
    for axis in sorted(
        range(len(shape)), key=lambda axis: (strides[axis] or math.inf, shape[axis])
    ):
        dense[axis], step = step, step * shape[axis]
    return tuple(dense)


def _in_memory_order(tensor: Any, strides: tuple[int, ...]) -> Array:
    axes = sorted(range(len(strides)), key=strides.__getitem__, reverse=True)
    return as_array(tensor, "a tensor").transpose(axes)


def _rebuild_tensor(
    buffer: Any,
    dtype: Any,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    requires_grad: bool,
    is_parameter: bool,
) -> Any:
    import torch

    tensor: Any = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    if type(buffer) is bytes and len(buffer) == tensor.nbytes and tensor.data_ptr():
        ctypes.memmove(tensor.data_ptr(), buffer, len(buffer))
    else:
        data = _own_bytes(buffer)
        worth_moving = len(data) >= MOVE_TENSOR_FROM and data.ctypes.data % tensor.itemsize == 0
        if not (worth_moving and move_memory(torch.from_numpy(data), tensor)):
            bytes_of(_in_memory_order(tensor, strides))[:] = data
    if is_parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_() if requires_grad else tensor


def _set_attributes(tensor: Any, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def reduce_on_storage(tensor: Any, storage: Any) -> tuple[Any, ...]:
    """As a view of whatever `storage` is unpickled as, which other tensors may share."""
    place = storage, tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    is_parameter = type(tensor) is not sys.modules["torch"].Tensor
    state = vars(tensor).copy(), tensor.grad if tensor.is_leaf else None
    arguments = place, tensor.dtype, tensor.requires_grad, is_parameter
    return _tensor_on_storage, arguments, state, None, None, _set_attributes_and_gradient


def _tensor_on_storage(place: Any, dtype: Any, requires_grad: bool, is_parameter: bool) -> Any:
    import torch

    tensor = torch.empty(0, dtype=dtype, device="cpu").set_(*place)
    if is_parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


def _set_attributes_and_gradient(tensor: Any, state: tuple[dict[str, Any], Any]) -> None:
    attributes, tensor.grad = state
    vars(tensor).update(attributes)
