"""Says who passed what, once the ranks have found that their calls differ."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from zmqdist.errors import MismatchError, name_ranks
from zmqdist.tensors import describe
from zmqdist.transports.reduce_op import ReduceOp

_LONGEST = 1000  # every mailbox holds this much
_PARAMETERS = {
    "broadcast": ("", "src="),
    "all_reduce": ("", "op="),
    "reduce": ("", "op=", "dst="),
    "gather": ("outputs=", "input=", "dst="),
    "scatter": ("output=", "inputs=", "src="),
}
_USUAL = ("output=", "input=", "op=")


def describe_call(operation: str, arguments: Sequence[Any]) -> bytes:
    labelled = zip(_PARAMETERS.get(operation, _USUAL), arguments, strict=False)
    shown = ", ".join(label + _show(label, value) for label, value in labelled if value is not None)
    return f"{operation}\0{shown}".encode()[:_LONGEST]


def mismatch(where: str, names: Sequence[int], descriptions: Sequence[bytes]) -> MismatchError:
    callers: dict[tuple[str, str], list[int]] = {}
    for name, description in zip(names, descriptions, strict=True):
        operation, _, shown = description.decode(errors="replace").partition("\0")
        callers.setdefault((operation, shown), []).append(name)
    one_operation = len({operation for operation, _ in callers}) == 1

    def tell(operation: str, shown: str, ranks: list[int]) -> str:
        if one_operation:
            return f"{name_ranks(ranks)} passed {shown}"
        return f"{name_ranks(ranks)} called {operation}" + (f"({shown})" if shown else "")

    odd_ones_first = sorted(callers.items(), key=lambda side: len(side[1]))
    sides = "; ".join(tell(*call, ranks) for call, ranks in odd_ones_first)
    advice = ", but what one rank sends is not what another expects" if len(callers) == 1 else ""
    return MismatchError(f"{where}: {sides}{advice}")


def _show(label: str, value: Any) -> str:
    if isinstance(value, np.ndarray):
        return describe(value)
    if isinstance(value, list):
        runs = [(text, len(list(run))) for text, run in itertools.groupby(map(describe, value))]
        return "[" + ", ".join(text if n == 1 else f"{n} x {text}" for text, n in runs) + "]"
    return ReduceOp(value).name if label == "op=" else str(value)
