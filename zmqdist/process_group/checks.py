"""The engine calls these for an argument that is not in its usual form.

Each converts the argument or raises an error that names it. Nothing has been sent by then.
"""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from shm.dtypes import ELEMENTS
from zmqdist.base.arrays import Array, as_array, describe, dtype_name, is_tensor
from zmqdist.base.tracers import active_tracer, untraceable
from zmqdist.base.units import Timeout, to_seconds
from zmqdist.errors import DistBackendError
from zmqdist.transports.reduce_op import ReduceOp, identity_of, meaningless, to_reduce_op

_FOR_VALUES = {
    "all_gather": "all_gather_values",
    "all_gather_single": "all_gather_values",
    "all_reduce": "all_reduce_value",
    "broadcast": "broadcast_value",
    "gather": "gather_values",
    "recv": "recv_value",
    "reduce": "all_reduce_value",
    "scatter": "scatter_values",
    "scan": "all_gather_values",
    "send": "send_value",
}


def array(operation: str, what: str, value: Any, writable: bool) -> Array:
    try:
        return as_array(value, f"{operation}: {what}", writable=writable)
    except (TypeError, ValueError) as error:
        is_array = isinstance(value, np.ndarray) or is_tensor(value)
        if not is_array and operation in _FOR_VALUES:
            error.args = (
                f"{error}; for a number or any other object, use {_FOR_VALUES[operation]}",
            )
        raise


def group_rank(ranks: Sequence[int], what: str, rank: Any, in_group: Any) -> int:
    """The group rank that a pair of arguments such as `src` and `group_src` names."""
    if (rank is None) == (in_group is None):
        raise ValueError(
            f"give either {what} or group_{what}" + (", not both" * (rank is not None))
        )
    name, given = (f"group_{what}", in_group) if rank is None else (what, rank)
    try:
        number = operator.index(given)
    except TypeError:
        raise TypeError(f"{name} must be an int, not {given!r}") from None
    if rank is None and not 0 <= number < len(ranks):
        raise ValueError(f"{name}={number} is not a rank of a group of {len(ranks)}")
    if rank is not None and number not in ranks:
        raise ValueError(
            f"{name}={number} is not in the group, whose global ranks are {list(ranks)}"
        )
    return number if rank is None else ranks.index(number)


def reduce_op(operation: str, op: Any) -> tuple[ReduceOp, float]:
    """The operation, and the factor of a `PREMUL_SUM`."""
    if (known := to_reduce_op(op)) is not ReduceOp.PREMUL_SUM:
        return known, 1.0
    if not hasattr(op, "factor"):
        raise ValueError(f"{operation}: PREMUL_SUM needs a factor, as in ReduceOp.PREMUL_SUM(0.5)")
    return known, float(op.factor)


def identity(operation: str, op: int, element: int) -> bytes:
    """The element that an exclusive scan gives to rank 0."""
    if (found := identity_of(ReduceOp(op), element)) is None:
        raise ValueError(
            f"{operation}: ReduceOp.{ReduceOp(op).name} has no identity for {ELEMENTS[element]}, "
            "so an exclusive scan would have no result on the first rank"
        )
    return found


def tag(operation: str, value: Any) -> int:
    if value is None:
        raise TypeError(f"{operation}: tag must be an int; only a receive may take any tag")
    number = operator.index(value)
    if not 0 <= number < 2**63:
        raise ValueError(f"tag must be between 0 and 2**63 - 1, not {value}")
    return number


def seconds(timeout: Timeout) -> float | None:
    """A timeout in seconds, or None if there is no limit."""
    limit = to_seconds(timeout)
    return None if math.isinf(limit) else limit


def split_sizes(operation: str, what: str, value: Any, sizes: Any, ranks: int) -> list[int]:
    """The number of rows for each rank, or an empty list for equal runs."""
    whole = _viewed(value)
    if whole.ndim == 0:
        raise ValueError(f"{operation}: {what} has no rows to split")
    try:
        counts = [] if sizes is None else [operator.index(size) for size in sizes]
    except TypeError:
        raise TypeError(f"{what}_split_sizes must be a list of ints, not {sizes!r}") from None
    if not counts and len(whole) % ranks:
        raise ValueError(
            f"{operation}: the rows of {what}, {describe(whole)}, do not divide among {ranks} ranks"
        )
    if counts and (len(counts) != ranks or min(counts) < 0 or sum(counts) != len(whole)):
        raise ValueError(
            f"{operation}: {what}_split_sizes must be {ranks} counts that add up to {len(whole)}, "
            f"not {counts}"
        )
    return counts


def check_absent(operation: str, what: str, values: Any, root: int, own: int) -> None:
    if not isinstance(values, list | tuple) or values:
        raise ValueError(f"{operation}: {what} is for rank {root} alone, but rank {own} passed one")


def check_not_traced(operation: str) -> None:
    if tracer := active_tracer():
        raise untraceable(tracer, operation, "make the call outside the trace")


def check_disjoint(operation: str, what: str, outputs: Sequence[Any]) -> None:
    for (i, first), (j, second) in itertools.combinations(enumerate(map(_viewed, outputs)), 2):
        if np.shares_memory(first, second):
            raise ValueError(
                f"{operation}: the outputs overlap: {what}[{i}] and {what}[{j}] share memory, "
                "but each needs an array of its own"
            )


def rows(operation: str, what: str, values: Any, own: int, ranks: int) -> tuple[Any, ...]:
    """One array for each rank, from an array that stands in for the list."""
    if values is None:
        raise ValueError(f"{operation}: rank {own} must pass {what}")
    if isinstance(values, list | tuple):
        raise ValueError(f"{operation}: {what} has {len(values)} entries for {ranks} ranks")
    if not (isinstance(values, np.ndarray) or is_tensor(values)):
        raise TypeError(
            f"{operation}: {what} must be a list, or an array with a row for each rank, "
            f"not {type(values).__name__}"
        )
    if tuple(values.shape[:1]) != (ranks,):
        raise ValueError(
            f"{operation}: {what} is {describe(_viewed(values))}, "
            f"but needs one row for each of {ranks} ranks"
        )
    whole = values.detach() if is_tensor(values) else values
    return tuple(whole[rank, ...] for rank in range(ranks))


def refuse_dtype(operation: str, what: str, value: Any, other: Any) -> NoReturn:
    raise ValueError(
        f"{operation}: {what} is {_dtype_of(value)}, "
        f"but the call's other arrays are {_dtype_of(other)}"
    )


def refuse_size(operation: str, what: str, value: Any, part: Any, times: int) -> NoReturn:
    needed = f"{times} times that of" if times > 1 else "that of"
    raise ValueError(
        f"{operation}: {what} is {describe(_viewed(value))}; "
        f"its size must be {needed} {describe(_viewed(part))}"
    )


def refuse_op(operation: str, op: int, value: Any) -> NoReturn:
    raise meaningless(op, _viewed(value).dtype)


def refuse_send_to_self(operation: str) -> NoReturn:
    raise ValueError("a rank cannot send to itself and wait; use isend")


def refuse_nested(operation: str) -> NoReturn:
    raise DistBackendError("a collective was called from inside another on the same group")


def _viewed(value: Any) -> Array:
    return as_array(value, "an array")


def _dtype_of(value: Any) -> str:
    return dtype_name(_viewed(value).dtype)
