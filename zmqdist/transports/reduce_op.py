"""The reductions, and what each means in plain numpy."""

import enum
import functools
from typing import Any

import numpy as np

from shm.dtypes import BFLOAT16, ELEMENTS
from shm.requests import Collective
from zmqdist.base.arrays import Array, dtype_name


class ReduceOp(enum.IntEnum):
    """How a reduction combines the ranks' arrays, element by element and in rank order.

    Attributes:
        SUM, PRODUCT: For numbers; for bool they mean `or` and `and`. Integers wrap around.
        AVG: The sum divided by the number of ranks, for floats and complex numbers.
        MIN, MAX: For bool, integers and floats. A NaN wins, as in numpy.
        BAND, BOR, BXOR: Bitwise and, or and exclusive or, for bool and integers.
    """

    SUM = 0
    AVG = 1
    PRODUCT = 2
    MIN = 3
    MAX = 4
    BAND = 5
    BOR = 6
    BXOR = 7


_FUNCTIONS = {
    ReduceOp.SUM: np.add,
    ReduceOp.AVG: np.add,
    ReduceOp.PRODUCT: np.multiply,
    ReduceOp.MIN: np.minimum,
    ReduceOp.MAX: np.maximum,
    ReduceOp.BAND: np.bitwise_and,
    ReduceOp.BOR: np.bitwise_or,
    ReduceOp.BXOR: np.bitwise_xor,
}


def to_reduce_op(op: Any) -> ReduceOp:
    """Accepts our `ReduceOp`, its number, torch's `ReduceOp`, or a name such as "sum"."""
    if isinstance(op, int) and not isinstance(op, bool):
        return ReduceOp(op)
    name = op if isinstance(op, str) else getattr(getattr(op, "op", op), "name", None)
    if not isinstance(name, str):
        raise TypeError(f"op must be a ReduceOp, not {op!r}")
    if name.strip().upper() not in ReduceOp.__members__:
        raise ValueError(f"op must be one of {', '.join(ReduceOp.__members__)}, not {name!r}")
    return ReduceOp[name.strip().upper()]


def reduction_of(call: Collective) -> tuple[ReduceOp, np.dtype[Any]] | None:
    """The operation and the dtype of a collective's pieces, if it reduces them."""
    if call.op is None:
        return None
    name = ELEMENTS[call.element]
    return ReduceOp(call.op), BFLOAT16 if name == "bfloat16" else np.dtype(name)


def combine(op: ReduceOp, dtype: np.dtype[Any], pieces: list[Array]) -> Array:
    """Reduce the bytes of each rank's piece in rank order. Half precision is done in float32."""
    with np.errstate(all="ignore"):
        values = [widen(piece, dtype) for piece in pieces]
        result: Array = functools.reduce(_FUNCTIONS[op], values)
        if op is ReduceOp.AVG:
            result = result.view(result.real.dtype) / len(pieces)
        return narrow(result, dtype).view(np.uint8)


def _is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "V" and dtype_name(dtype) == "bfloat16"


def widen(piece: Array, dtype: np.dtype[Any]) -> Array:
    if _is_bfloat16(dtype):
        return (piece.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return piece.view(dtype).astype(np.float32) if dtype == np.float16 else piece.view(dtype)


def narrow(values: Array, dtype: np.dtype[Any]) -> Array:
    if _is_bfloat16(dtype):
        bits = values.view(np.uint32)
        rounded = np.where(np.isnan(values), bits | 0x400000, bits + 0x7FFF + (bits >> 16 & 1))
        return (rounded >> 16).astype(np.uint16)
    return values.astype(np.float16) if dtype == np.float16 else values
