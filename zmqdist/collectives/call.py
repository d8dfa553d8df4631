"""The checked path of a collective: for tensors, views, asynchronous calls, and mistakes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from zmqdist.collectives.group import ProcessGroup
from zmqdist.collectives.work import Work
from zmqdist.tensors import Array, as_array, contiguous, describe, dtype_name
from zmqdist.transports.reduce_op import ReduceOp, checked_op


def global_rank(group: ProcessGroup, what: str, rank: int | None, group_rank: int | None) -> int:
    """The rank that a pair of arguments such as `src` and `group_src` names."""
    names = group._names
    if (rank is None) == (group_rank is None):
        raise ValueError(
            f"give either {what} or group_{what}" + (", not both" * (rank is not None))
        )
    given: Any = group_rank if rank is None else rank
    try:
        number = operator.index(given)
    except TypeError:
        raise TypeError(
            f"{'group_' * (rank is None)}{what} must be an int, not {given!r}"
        ) from None
    if rank is None and not 0 <= number < len(names):
        raise ValueError(f"group_{what}={number} is not a rank of a group of {len(names)}")
    if rank is not None and number not in names:
        raise ValueError(
            f"{what}={number} is not in the group, whose global ranks are {list(names)}"
        )
    return names[number] if rank is None else number


class Call:
    """Collects one call's arguments as numpy views, refusing any that cannot work, then runs it."""

    def __init__(self, operation: str, group: ProcessGroup) -> None:
        self.operation, self.group = operation, group
        self.me = group._names[group._rank]
        self._dtype: np.dtype[Any] | None = None
        self._written: list[Array] = []
        self._results: list[Any] = []
        self._reduces = False
        self.arrange: Callable[..., Sequence[Any]] = lambda *arguments: arguments
        """Turns the arguments, once they are contiguous, into those of the C function."""

    def reads(self, value: Any, what: str) -> Array:
        return self._take(value, what, writable=False)

    def writes(self, value: Any, what: str) -> Array:
        # A view of its own, since the same array may be an input too, whose copy must not go back.
        array = self._take(value, what, writable=True).view()
        self._written.append(array)
        self._results.append(value)
        return array

    def updates(self, value: Any, what: str, written: bool) -> Array:
        """For an array that only some ranks write, but that is the result on all."""
        if written:
            return self.writes(value, what)
        self._results.append(value)
        return self.reads(value, what)

    def reads_each(self, values: Any, what: str) -> list[Array]:
        return [self.reads(v, f"{what}[{i}]") for i, v in enumerate(self._one_each(values, what))]

    def writes_each(self, values: Any, what: str) -> list[Array]:
        return [self.writes(v, f"{what}[{i}]") for i, v in enumerate(self._one_each(values, what))]

    def only_at(self, root: int, values: Any, what: str) -> None:
        if values is not None and (not isinstance(values, list | tuple) or values):
            raise self.error(f"{what} is for rank {root} alone, but rank {self.me} passed one")

    def op(self, op: Any) -> ReduceOp:
        assert self._dtype is not None
        self._reduces = True
        return checked_op(op, self._dtype)

    def check_size(self, array: Array, what: str, part: Array, times: int = 1) -> None:
        if array.size != part.size * times:
            needed = f"{times} times that of" if times > 1 else "that of"
            raise self.error(
                f"{what} is {describe(array)}; its size must be {needed} {describe(part)}"
            )

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self.operation}: {problem}")

    def run(self, async_op: bool, *arguments: Any) -> Work | None:
        return start(
            self.group, self.operation, functools.partial(self._execute, arguments), async_op
        )

    def _take(self, value: Any, what: str, writable: bool) -> Array:
        array = as_array(value, f"{self.operation}: {what}", writable=writable)
        if self._dtype is None:
            self._dtype = array.dtype
        if array.dtype is self._dtype:
            return array
        if array.dtype != self._dtype and dtype_name(array.dtype) != dtype_name(self._dtype):
            raise self.error(
                f"{what} is {dtype_name(array.dtype)}, but the call's other arrays are "
                f"{dtype_name(self._dtype)}"
            )
        return array.view(self._dtype)  # equal dtypes may print differently, which C goes by

    def _one_each(self, values: Any, what: str) -> Sequence[Any]:
        if values is None:
            raise self.error(f"rank {self.me} must pass {what}")
        if not isinstance(values, list | tuple):
            raise TypeError(f"{self.operation}: {what} must be a list, not {type(values).__name__}")
        if len(values) != self.group.size():
            raise self.error(f"{what} has {len(values)} entries for {self.group.size()} ranks")
        return values

    def _execute(self, arguments: tuple[Any, ...]) -> list[Any]:
        """Copies of views are made only now, so that they hold the results of earlier calls."""
        copies: list[tuple[Array, Array]] = []

        def plain(value: Any) -> Any:
            if isinstance(value, list):
                return [plain(item) for item in value]
            if not isinstance(value, np.ndarray):
                return value
            swapped = self._reduces and not value.dtype.isnative
            array = (
                value.astype(value.dtype.newbyteorder("="), "C") if swapped else contiguous(value)
            )
            if array is not value and any(value is written for written in self._written):
                copies.append((value, array))
            return array

        self.group._link.call(self.operation, *self.arrange(*map(plain, arguments)))
        for view, copy in copies:
            view[...] = copy
        return self._results


def start(
    group: ProcessGroup, operation: str, task: Callable[[], list[Any]], async_op: bool
) -> Work | None:
    """Run a task in the group's order: now, or in the background."""
    link = group._link
    link.watch.raise_if_forked()
    if async_op:
        return Work(link.turns.submit(task), functools.partial(link.overdue, operation))
    link.turns.run(task)
    return None
