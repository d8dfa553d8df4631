"""What a `ReduceOp` means for Python values, as `all_reduce_value` applies it.

Containers are reduced element by element, and arrays with the loops that `all_reduce` uses. Every
rank has all the values and does the same work, so all get the same result or the same error.
"""

from __future__ import annotations

import copy
import functools
import operator
import sys
from collections import Counter
from collections.abc import Callable, MutableMapping, MutableSequence, Sequence
from typing import Any

import numpy as np

from zmqdist.base.arrays import Array, as_array, bytes_of, describe, is_tensor
from zmqdist.errors import MismatchError, name_ranks
from zmqdist.transports.reduce_op import ReduceOp, combine, meaningless

Combine = Callable[[Any, Any], Any]
_NUMBERS = frozenset([int, float, bool, complex])
_SINGLE = "a single value"
_MOST_KEYS_SHOWN = 10


def reduce_values(op: ReduceOp, values: Sequence[Any], global_ranks: Sequence[int]) -> Any:
    if _NUMBERS.issuperset(map(type, values)):
        result = functools.reduce(_OPERATORS[op], values)
        return result / len(values) if op is ReduceOp.AVG else result
    return _Reduction(op, global_ranks).reduce(values, "value")


class _Reduction:
    """Each method takes the ranks' values, and the path to them for errors: "value[0]['loss']"."""

    def __init__(self, op: ReduceOp, global_ranks: Sequence[int]) -> None:
        self._op, self._global_ranks = op, global_ranks

    def reduce(self, values: Sequence[Any], path: str) -> Any:
        kinds = [_kind_of(value) for value in values]
        self._require_equal(kinds, kinds, path)
        return _METHODS[kinds[0]](self, values, path)

    def singles(self, values: Sequence[Any], path: str) -> Any:
        if all(map(_has_half_precision, values)):  # which is rounded only once
            return self._combine([np.asarray(value) for value in values], path)[()]
        if self._op is ReduceOp.AVG:  # the sum of numpy's integers would wrap around
            values = [v.item() if _is_numpy_integer(v) else v for v in values]
        result = functools.reduce(_OPERATORS[self._op], values)
        return result / len(values) if self._op is ReduceOp.AVG else result

    def sequences(self, values: Sequence[Any], path: str) -> Any:
        lengths = [f"{len(value)} elements" for value in values]
        self._require_equal(lengths, lengths, path)
        columns, first = enumerate(zip(*values, strict=True)), values[0]
        results = [self.reduce(column, f"{path}[{index}]") for index, column in columns]
        if isinstance(first, tuple):
            return getattr(first, "_make", type(first))(results)
        result = copy.copy(first)
        for index, value in enumerate(results):
            result[index] = value
        return result

    def mappings(self, values: Sequence[Any], path: str) -> Any:
        self._require_same_keys([value.keys() for value in values], "keys", path)
        result = copy.copy(values[0])
        for key in values[0]:
            result[key] = self.reduce([value[key] for value in values], f"{path}[{key!r}]")
        return result

    def counters(self, values: Sequence[Any], path: str) -> Any:
        """A key that is missing counts as 0, and `&` and `|` keep the meaning that they have."""
        if self._op in (ReduceOp.BAND, ReduceOp.BOR):
            return self.singles(values, path)
        keys = dict.fromkeys(key for value in values for key in value)
        return Counter(self.mappings([{k: value[k] for k in keys} for value in values], path))

    def arrays(self, values: Sequence[Any], path: str) -> Any:
        first = values[0]
        viewed = [np.asarray(value) if _is_jax_array(value) else value for value in values]
        combined = self._combine(viewed, path)
        if _is_jax_array(first):
            return sys.modules["jax"].device_put(combined)
        result = first.detach().clone() if is_tensor(first) else first.copy("K")
        output = as_array(result, path)
        output[...] = combined if combined.dtype.kind != "V" else combined.view(output.dtype)
        return result

    def series(self, values: Sequence[Any], path: str) -> Any:
        values, dtypes = self._aligned(values, path), [f"{each.dtype}" for each in values]
        self._require_equal(dtypes, dtypes, path)
        first, dtype = values[0], values[0].dtype

        def combined(*conversion: Any, **options: Any) -> Any:
            arrays = [each.to_numpy(*conversion, **options) for each in values]
            return type(first)(self._combine(arrays, path), first.index, name=first.name)

        if isinstance(dtype, np.dtype):
            return combined()
        if getattr(dtype, "tz", None):
            return combined(f"M8[{dtype.unit}]").dt.tz_localize("UTC").dt.tz_convert(dtype.tz)
        if hasattr(dtype, "numpy_dtype") and dtype.kind in "biuf":  # a missing value wins
            missing = np.any([each.isna() for each in values], axis=0)
            return combined(dtype.numpy_dtype, na_value=0).astype(dtype).mask(missing)
        raise meaningless(self._op, dtype)

    def frames(self, values: Sequence[Any], path: str) -> Any:
        values, result = self._aligned(values, path), values[0].copy()
        for index, name in enumerate(result.columns):
            column = self.series([value.iloc[:, index] for value in values], f"{path}[{name!r}]")
            result.isetitem(index, column)
        return result

    def _aligned(self, values: Sequence[Any], path: str) -> Sequence[Any]:
        """pandas objects whose labels are in the first one's order."""
        for axis, labels in enumerate(values[0].axes):
            if not all(value.axes[axis].equals(labels) for value in values):
                self._require_same_keys([value.axes[axis] for value in values], "labels", path)
                values = [value.reindex(labels, axis=axis) for value in values]
        return values

    def _combine(self, values: Sequence[Any], path: str) -> Array:
        arrays = [as_array(value, f"all_reduce_value: {path}") for value in values]
        arrays = [a if a.dtype.isnative else a.astype(a.dtype.newbyteorder("=")) for a in arrays]
        descriptions, first = [describe(array) for array in arrays], arrays[0]
        self._require_equal(descriptions, descriptions, path)
        pieces = [bytes_of(np.ascontiguousarray(array)) for array in arrays]
        return np.ndarray(first.shape, first.dtype, combine(self._op, first.dtype, pieces))

    def _require_same_keys(self, keys: Sequence[Any], what: str, path: str) -> None:
        sets = [set(each) for each in keys]
        if any(each != sets[0] for each in sets):
            common = set.intersection(*sets)
            extras = [[key for key in each if key not in common] for each in keys]
            shown = [
                f"the extra {what} {extra[:_MOST_KEYS_SHOWN]}" if extra else f"no extra {what}"
                for extra in extras
            ]
            self._require_equal(sets, shown, path)

    def _require_equal(self, facts: Sequence[Any], shown: Sequence[str], path: str) -> None:
        if all(fact == facts[0] for fact in facts):
            return
        sides: dict[str, list[int]] = {}
        for rank, text in zip(self._global_ranks, shown, strict=True):
            sides.setdefault(text, []).append(rank)
        told = "; ".join(f"{name_ranks(ranks)} passed {text}" for text, ranks in sides.items())
        raise MismatchError(f"all_reduce_value(op={self._op.name}): for {path}, {told}")


_METHODS: dict[str, Callable[[_Reduction, Sequence[Any], str], Any]] = {
    _SINGLE: _Reduction.singles,
    "a tuple": _Reduction.sequences,
    "a list": _Reduction.sequences,
    "a dict": _Reduction.mappings,
    "a Counter": _Reduction.counters,
    "an array": _Reduction.arrays,
    "a Series": _Reduction.series,
    "a DataFrame": _Reduction.frames,
}


def _kind_of(value: Any) -> str:
    if type(value) in _NUMBERS:
        return _SINGLE
    if isinstance(value, np.ndarray) or is_tensor(value) or _is_jax_array(value):
        return "an array"
    if isinstance(value, tuple):
        return "a tuple"
    if isinstance(value, MutableSequence) and not isinstance(value, bytearray):
        return "a list"
    if isinstance(value, MutableMapping):
        return "a Counter" if isinstance(value, Counter) else "a dict"
    for name in ("Series", "DataFrame"):
        if isinstance(value, getattr(sys.modules.get("pandas"), name, ())):
            return f"a {name}"
    return _SINGLE


def _is_jax_array(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def _has_half_precision(value: Any) -> bool:
    return isinstance(value, np.generic) and value.dtype.name in ("float16", "bfloat16")


def _is_numpy_integer(value: Any) -> bool:
    return isinstance(value, np.generic) and value.dtype.kind in "biu"


def _extreme(beats: Combine) -> Combine:
    """The minimum or maximum of two values. As for arrays, a NaN wins."""

    def choose(first: Any, second: Any) -> Any:
        if isinstance(first, (set, frozenset)):  # which are ordered only by inclusion
            raise TypeError("sets have no MIN or MAX; use BAND to intersect or BOR to unite them")
        return second if second != second or beats(second, first) else first

    return choose


_OPERATORS: dict[ReduceOp, Combine] = {
    ReduceOp.SUM: operator.add,
    ReduceOp.AVG: operator.add,
    ReduceOp.PRODUCT: operator.mul,
    ReduceOp.MIN: _extreme(operator.lt),
    ReduceOp.MAX: _extreme(operator.gt),
    ReduceOp.BAND: operator.and_,
    ReduceOp.BOR: operator.or_,
    ReduceOp.BXOR: operator.xor,
}
