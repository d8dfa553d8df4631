"""Tells the C core about the dtypes that it does not know by number."""

import functools
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

ELEMENTS = (
    *("", "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", np.dtype(np.longdouble).name),
    *("complex64", "complex128", np.dtype(np.clongdouble).name),
    *("datetime64", "timedelta64"),
)
"""The names of the dtypes that can be reduced, in the order of `element` in kernels/reduce.h."""

BFLOAT16 = np.dtype([("bfloat16", "<u2")])
"""numpy has no bfloat16, so torch's is viewed as this. It counts as the same as ml_dtypes'."""
_TIME_UNITS = ("Y", "M", "W", "D", "h", "m", "s", "ms", "us", "ns", "ps", "fs", "as")
PICKLED = 255
"""The `code` of a message that holds an object; see csrc/python/objects.h."""


class Description(NamedTuple):
    code: int
    """Equal for dtypes whose bytes mean the same. For one of `ELEMENTS` it is the index there."""
    element: int
    """The index in `ELEMENTS` once the byte order is the machine's; 0 if there is none."""
    swap_bytes: int
    """If not 0, reversing every so many bytes gives the machine's byte order."""
    fields: bytes
    """Offsets and lengths, as pairs of int64, if some bytes of an item belong to no field."""


_described: dict[int, np.dtype[Any]] = {}


def dtype_of(element: int) -> np.dtype[Any]:
    return BFLOAT16 if ELEMENTS[element] == "bfloat16" else np.dtype(ELEMENTS[element])


def find(code: int, item_size: int) -> np.dtype[Any] | None:
    """The dtype that has a code. A structured one is found only if this process has used it."""
    if code < len(ELEMENTS):
        return dtype_of(code)
    if code not in _described:
        times = [f"{kind}8[{unit}]" for kind in "Mm" for unit in _TIME_UNITS]
        for name in (f"S{item_size}", f"U{item_size // 4}", f"V{item_size}", *times):
            if describe(np.dtype(name)).code == code:
                return np.dtype(name)
    return _described.get(code)


@functools.lru_cache(maxsize=256)
def describe(dtype: np.dtype[Any]) -> Description:
    name = "bfloat16" if dtype == BFLOAT16 else dtype.name
    name, unit, _ = name.partition("[")
    element = ELEMENTS.index(name) if name in ELEMENTS else 0
    if element and dtype.isnative and not unit:
        return Description(element, element, 0, b"")
    import hashlib  # loads OpenSSL, which a job on plain numbers never needs

    digest = hashlib.blake2b(repr(_canonical(dtype)).encode(), digest_size=8).digest()
    number_bytes = dtype.itemsize // (2 if dtype.kind == "c" else 1)
    swap_bytes = number_bytes if element and not dtype.isnative else 0
    runs = _merged(sorted(_leaves(dtype, 0)))
    has_gaps = runs != [(0, dtype.itemsize)]
    fields = b"".join(struct.pack("qq", *run) for run in runs or [(0, 0)]) if has_gaps else b""
    code = int.from_bytes(digest, "little")
    if dtype.kind == "V" or not dtype.isnative:
        _described[code] = dtype
    return Description(code, element, swap_bytes, fields)


def _canonical(dtype: np.dtype[Any]) -> object:
    """Equal dtypes may print differently, as a record array's and an aligned one's do."""
    if dtype.subdtype:
        return _canonical(dtype.base), dtype.shape
    if dtype.names is None:
        return str(dtype)
    assert dtype.fields is not None
    fields = [(name, _canonical(dtype[name]), dtype.fields[name][1]) for name in dtype.names]
    return fields, dtype.itemsize


def _leaves(dtype: np.dtype[Any], offset: int) -> Iterator[tuple[int, int]]:
    if dtype.base.fields is None:
        yield offset, dtype.itemsize
    elif dtype.subdtype:
        for start in range(offset, offset + dtype.itemsize, dtype.base.itemsize or 1):
            yield from _leaves(dtype.base, start)
    else:
        for field in dtype.base.fields.values():
            yield from _leaves(field[0], offset + field[1])


def _merged(runs: list[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for offset, length in runs:
        if merged and offset <= sum(merged[-1]):
            start, earlier = merged.pop()
            offset, length = start, max(earlier, offset + length - start)
        merged.append((offset, length))
    return merged
