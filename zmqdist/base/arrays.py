"""Any array or CPU tensor, as a numpy array on the same memory. Never imports torch."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from shm.dtypes import BFLOAT16

Array = np.ndarray[Any, np.dtype[Any]]


class _HasShape(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


Rows = Sequence[Any] | _HasShape
"""An array or a tensor for each rank: in a list, or as the rows of one."""


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, getattr(torch, "Tensor", ()))


def as_array(value: Any, what: str, *, writable: bool = False) -> Array:
    """A view, never a copy. `what` names the argument in errors."""
    array = value if type(value) is np.ndarray else _view(value, what, writable)
    if array.dtype.hasobject:
        raise TypeError(
            f"{what} has dtype {array.dtype}, which holds Python objects; "
            "send those with broadcast_value or all_gather_values"
        )
    if writable and not array.flags.writeable:
        raise ValueError(
            f"{what} is read-only, but the result is written to it; pass a copy from np.array()"
        )
    if writable and not array.flags.c_contiguous and _repeats_elements(array):
        raise ValueError(f"{what} has elements that share memory, so it cannot hold the result")
    return array


def contiguous(array: Array) -> Array:
    """The array itself if the C core can use it, otherwise a copy."""
    return array if array.flags.c_contiguous and array.flags.aligned else array.copy()


def bytes_of(array: Array) -> Array:
    """The memory of a contiguous array."""
    return array.reshape(-1).view(np.uint8) if array.nbytes else np.empty(0, np.uint8)


def dtype_name(dtype: np.dtype[Any]) -> str:
    return "bfloat16" if dtype == BFLOAT16 else str(dtype)


def usable_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """With ml_dtypes, numpy can compute with bfloat16 and not only hold it."""
    with contextlib.suppress(ImportError):
        if dtype == BFLOAT16:
            import ml_dtypes

            dtype = np.dtype(ml_dtypes.bfloat16)
    return dtype


def describe(array: Array) -> str:
    """For messages: "float32[3, 4]"."""
    return f"{dtype_name(array.dtype)}{list(array.shape)}"


def _repeats_elements(array: Array) -> bool:
    """As after `expand` or `unfold`. In a slice, each axis steps over all the shorter ones."""
    span = array.itemsize
    for step, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1 and step < span:
            return True
        span += step * (length - 1)
    return False


def _view(value: Any, what: str, writable: bool) -> Array:
    if is_tensor(value):
        return _view_tensor(value, what, writable)
    if isinstance(value, np.ndarray):
        if isinstance(value, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
            raise TypeError(f"{what} is a masked array, and its mask would not travel")
        return np.asarray(value)
    try:
        return np.asarray(memoryview(value))
    except (BufferError, TypeError, ValueError):
        pass
    kind = type(value).__name__
    if not hasattr(value, "__dlpack__"):
        raise TypeError(f"{what} must be a numpy array or a CPU tensor, not {kind}")
    if value.__dlpack_device__()[0] != 1:
        raise ValueError(f"{what} is not in the CPU's memory, and zmqdist is CPU only")
    try:
        return np.from_dlpack(value)  # which is read-only unless the exporter says otherwise
    except (BufferError, RuntimeError, TypeError) as error:
        raise TypeError(
            f"{what} is a {kind} that numpy cannot view ({error}); pass a copy from np.array()"
        ) from None


class _Memory:
    """Shows numpy the writable memory of an owner, which it keeps alive."""

    def __init__(
        self,
        owner: Any,
        address: int,
        width: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...] | None,
    ) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "typestr": f"|V{width}",
            "shape": shape,
            "strides": strides,
        }


def _view_tensor(tensor: Any, what: str, writable: bool) -> Array:
    if not tensor.is_cpu:
        raise ValueError(f"{what} is on the device {tensor.device}, and zmqdist is CPU only")
    if tensor.layout is not sys.modules["torch"].strided or tensor.is_quantized or tensor.is_nested:
        raise TypeError(f"{what} is not a dense tensor")
    if tensor.is_conj() or tensor.is_neg():
        if writable:
            kind, cure = ("conjugated", "conj") if tensor.is_conj() else ("negated", "neg")
            raise ValueError(
                f"{what} is a lazily {kind} view, which cannot hold the result; "
                f"pass the copy that resolve_{cure}() returns"
            )
        tensor = tensor.resolve_conj().resolve_neg()
    name = str(tensor.dtype).removeprefix("torch.")
    native = name in _NUMPY_NAMES
    dtype = np.dtype(name) if native else np.dtype([(name, f"<u{tensor.element_size()}")])
    if not tensor.numel():
        return np.empty(tuple(tensor.shape), dtype)
    if tensor.data_ptr() in (0, tensor.storage_offset() * dtype.itemsize):  # its storage is at null
        raise TypeError(f"{what} is a {type(tensor).__name__} with no memory of its own")
    # `Tensor.numpy()` would forbid resizing the storage for good, which FSDP needs to do.
    width = dtype.itemsize
    strides = None if tensor.is_contiguous() else tuple(step * width for step in tensor.stride())
    memory = _Memory(tensor, tensor.data_ptr(), width, tuple(tensor.shape), strides)
    return np.asarray(memory).view(dtype)


_NUMPY_NAMES = frozenset(
    ["bool", "float16", "float32", "float64", "complex64", "complex128"]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
)
