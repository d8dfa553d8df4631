"""Equality that looks into arrays, tensors and containers, and says where they differ."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from zmqdist.base.arrays import Array, is_tensor

FLOAT_TOLERANCE = 1e-5


def difference(a: Any, b: Any, tolerance: float | None, where: str = "") -> str | None:
    """The first difference, or None. With no `tolerance`, floats get `FLOAT_TOLERANCE`."""
    at = f"at {where}: " if where else ""
    if _is_array(a) or _is_array(b):
        problem = _array_difference(_to_array(a), _to_array(b), tolerance)
        return problem and at + problem
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        if a.keys() != b.keys():
            return f"{at}the keys differ: {list(a)} != {list(b)}"
        pairs = [(key, a[key], b[key]) for key in a]
    elif isinstance(a, list | tuple) and isinstance(b, list | tuple):
        if len(a) != len(b):
            return f"{at}the lengths differ: {len(a)} != {len(b)}"
        pairs = [(index, a[index], b[index]) for index in range(len(a))]
    else:
        numeric = isinstance(a, numbers.Number) and isinstance(b, numbers.Number)
        same = a == b or (numeric and _agree(np.asarray(a), np.asarray(b), tolerance))
        return None if same else f"{at}{a!r} != {b!r}"
    found = (difference(x, y, tolerance, f"{where}[{key!r}]") for key, x, y in pairs)
    return next(filter(None, found), None)


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)


def _to_array(value: Any) -> Array:
    if is_tensor(value):
        value = value.detach().to_dense()
        value = (value.double() if value.is_floating_point() else value).numpy(force=True)
    array = np.asarray(value)
    return array.astype(float) if array.dtype.name.startswith(("bfloat", "float8")) else array


def _array_difference(a: Array, b: Array, tolerance: float | None) -> str | None:
    if a.size == b.size == 1 and 0 in (a.ndim, b.ndim):  # one element against a plain number
        a, b = a.reshape(()), b.reshape(())
    if a.shape != b.shape:
        return f"the shapes differ: {a.shape} != {b.shape}"
    wrong = np.argwhere(np.atleast_1d(~_agree(a, b, tolerance)))
    if not len(wrong):
        return None
    first = tuple(wrong[0].tolist()[: a.ndim])
    where = f"{len(wrong)} of {a.size} elements differ, first at {list(first)}: " if a.ndim else ""
    return f"{where}{a[first]} != {b[first]}"


def _agree(a: Array, b: Array, tolerance: float | None) -> Array:
    kinds = {a.dtype.kind, b.dtype.kind}
    try:
        same = (a == b) | ((a != a) & (b != b))  # NaN equals NaN here
    except TypeError:  # structured arrays with different fields
        same = np.zeros(a.shape, bool)
    if kinds <= set("biufc") and kinds & set("fc"):
        limit = FLOAT_TOLERANCE if tolerance is None else tolerance
        with np.errstate(all="ignore"):
            same = same | (abs(a - b) <= limit)
    elif kinds <= set("biu") and tolerance:  # as Python's integers, which cannot wrap around
        same = same | (abs(a.astype(object) - b.astype(object)) <= tolerance)
    return np.asarray(same, bool)
