"""The reductions, and how Python applies them to pieces that the engine has not moved."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from shm import core
from shm.dtypes import describe, dtype_of
from shm.requests import Collective
from zmqdist.base.arrays import Array, dtype_name


class ReduceOp(enum.IntEnum):
    """How a reduction combines the ranks' arrays, element by element and in rank order.

    Attributes:
        SUM, PRODUCT: For numbers; for bool they mean `or` and `and`. Integers wrap around.
            SUM is for timedelta64 too.
        AVG: The sum divided by the number of ranks, for floats and complex numbers.
        MIN, MAX: For bool, integers, floats, datetime64 and timedelta64. A NaN or a NaT wins, as in
            numpy.
        BAND, BOR, BXOR: Bitwise and, or and exclusive or, for bool and integers.
        PREMUL_SUM: Call it with a factor, by which this rank's floats are multiplied before they
            are added: `ReduceOp.PREMUL_SUM(0.5)`. Each rank may give its own.
    """

    SUM = 0
    AVG = 1
    PRODUCT = 2
    MIN = 3
    MAX = 4
    BAND = 5
    BOR = 6
    BXOR = 7
    PREMUL_SUM = 8

    def __call__(self, factor: float) -> Premultiplied:
        if self is not ReduceOp.PREMUL_SUM:
            raise TypeError(f"only PREMUL_SUM takes a factor, and this is {self.name}")
        return Premultiplied(self, float(factor))


class Premultiplied(NamedTuple):
    op: ReduceOp
    factor: float


Op = ReduceOp | Premultiplied | str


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
    return ReduceOp(call.op), dtype_of(call.element)


def identity_of(op: ReduceOp, element: int) -> bytes | None:
    """The bytes of the element that leaves any other as it is, if there is one."""
    dtype = dtype_of(element)
    wide = widen(np.empty(0, np.uint8), dtype).dtype
    value: Any = 1 if op is ReduceOp.PRODUCT else 0
    if op is ReduceOp.AVG or (wide.kind in "mM" and op is not ReduceOp.SUM):
        return None
    if op is ReduceOp.SUM:
        return bytes(dtype.itemsize)
    if op in (ReduceOp.MIN, ReduceOp.MAX):
        whole = np.iinfo(wide) if wide.kind in "iu" else None
        least, most = (whole.min, whole.max) if whole else (-np.inf, np.inf)
        value = most if op is ReduceOp.MIN else least
        value = op is ReduceOp.MIN if wide.kind == "b" else value
    elif op is ReduceOp.BAND:
        value = ~np.zeros((), wide)
    return narrow(np.full(1, value, wide), dtype).tobytes()


def combine(op: ReduceOp, dtype: np.dtype[Any], pieces: list[Array]) -> Array:
    """Reduce the bytes of each rank's piece in rank order, with the engine's own loops."""
    result = np.empty(len(pieces[0]), np.uint8)
    if not core.reduce(op, describe(dtype).element, result, np.concatenate(pieces)):
        raise meaningless(op, dtype)
    return result


def reducer_of(call: Collective) -> Callable[[Array, list[Array]], None] | None:
    """If the call reduces: a function that fills this rank's output from all the ranks' pieces."""
    if not (reduction := reduction_of(call)):
        return None

    def fill(output: Array, pieces: list[Array]) -> None:
        if sources := pieces[: call.scan_sources]:
            output[:] = combine(*reduction, sources)

    return fill


def meaningless(op: int, dtype: np.dtype[Any]) -> TypeError:
    return TypeError(f"ReduceOp.{ReduceOp(op).name} has no meaning for {dtype_name(dtype)}")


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
