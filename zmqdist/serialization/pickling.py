"""Objects as a pickle stream and, apart from it, the elements of the arrays inside them."""

import math
import pickle
import sys
import types
from collections.abc import Sequence
from typing import Any

import cloudpickle
import numpy as np

from shm._core import is_plain, move_memory
from zmqdist.base.arrays import Array, as_array, bytes_of, contiguous, is_tensor
from zmqdist.serialization.closures import NAMED_KINDS, ClosurePickler, find
from zmqdist.transports.tuning import MOVE_TENSOR_FROM, OUT_OF_BAND_FROM

Packed = tuple[bytes, list[memoryview]]
"""A stream, and views of the sender's own arrays wherever those are contiguous."""


class Packer(ClosurePickler):
    """With `same_program`, what `__main__` defines travels by name, as with plain pickle.

    The receiver then uses its own classes and globals. Anything else that has no importable name,
    such as a closure, travels by value.
    """

    memo: Any

    def __init__(self, same_program: bool) -> None:
        self._same_program = same_program
        self._written: list[bytes] = []
        buffers: list[memoryview] = []
        self._buffers = buffers

        def keep_inside(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            if len(raw) >= OUT_OF_BAND_FROM:
                buffers.append(raw)
            return len(raw) < OUT_OF_BAND_FROM

        super().__init__(types.SimpleNamespace(write=self._written.append), 5, keep_inside)

    def pack(self, value: object) -> Packed:
        """If this raises, the packer holds a part of the value, and must not be used again."""
        try:
            pickle.Pickler.dump(self, value)
        except RecursionError as error:
            raise pickle.PicklingError("the object is nested too deeply to pickle") from error
        packed = b"".join(self._written), self._buffers.copy()
        self.memo = {}  # clear_memo() would keep, and wipe, a table of its largest size ever
        self.globals_ref.clear()
        self._written.clear()
        self._buffers.clear()
        return packed

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and not value.dtype.hasobject:
            return _reduce_array(value)
        if isinstance(value, NAMED_KINDS):
            if _has_name(value, self._same_program):
                return NotImplemented
        elif is_plain_tensor(value):
            return reduce_tensor(value)
        return super().reducer_override(value)


_idle_packers: dict[bool, list[Packer]] = {False: [], True: []}


def pack(value: object, same_program: bool) -> Packed:
    """Pickle a value. Making a packer costs more than most values do, so packers are reused."""
    if is_plain(value):
        return pickle.dumps(value, 5), []
    idle = _idle_packers[same_program]
    try:
        packer = idle.pop()
    except IndexError:
        packer = Packer(same_program)
    packed = packer.pack(value)
    idle.append(packer)
    return packed


def unpack(stream: bytes | memoryview, buffers: Sequence[Any] = ()) -> Any:
    """Arrays in the result use the writable `buffers` as their memory."""
    return pickle.loads(stream, buffers=buffers)


def is_plain_tensor(value: Any) -> bool:
    if not is_tensor(value):
        return False
    torch = sys.modules["torch"]
    dense = value.layout is torch.strided and not (value.is_quantized or value.is_nested)
    return type(value) in (torch.Tensor, torch.nn.Parameter) and dense and value.is_cpu


def _has_name(value: Any, same_program: bool) -> bool:
    """Quick answers only; cloudpickle decides the rest."""
    module = value.__module__
    if module == "__main__":
        if not same_program:
            return False
    elif cloudpickle.list_registry_pickle_by_value():
        return False
    return find(module, getattr(value, "__qualname__", "")) is value


def _elements(array: Array) -> pickle.PickleBuffer:
    """Not of a memoryview, which crashes the garbage collector if both end up in one cycle."""
    elements: Any = bytes_of(contiguous(array))
    return pickle.PickleBuffer(elements)


def _reduce_array(array: Array) -> tuple[Any, ...]:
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
    elements = _elements(_in_memory_order(tensor, strides))
    return _rebuild_tensor, (elements, *facts), vars(tensor) or None, None, None, _set_attributes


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

    data = _own_bytes(buffer)
    tensor: Any = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    worth_moving = len(data) >= MOVE_TENSOR_FROM and data.ctypes.data % tensor.element_size() == 0
    if not (worth_moving and move_memory(torch.from_numpy(data), tensor)):
        bytes_of(_in_memory_order(tensor, strides))[:] = data
    if is_parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


def _set_attributes(tensor: Any, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)
