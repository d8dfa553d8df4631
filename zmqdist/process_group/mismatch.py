"""Says who passed what, once the ranks have found that their calls differ."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

from shm import dtypes
from shm.dtypes import ELEMENTS, PICKLED
from shm.requests import Collective, Message
from zmqdist.base.arrays import as_array, describe, dtype_name
from zmqdist.errors import MismatchError, name_ranks
from zmqdist.transports.reduce_op import ReduceOp

_LONGEST = 1000  # bytes of one rank's part in the message
_LABELS = {  # of the two array arguments, and of the root
    "broadcast": ("", "", "src="),
    "all_reduce": ("", "", ""),
    "scan": ("", "", ""),
    "reduce": ("", "", "dst="),
    "gather": ("outputs=", "input=", "dst="),
    "scatter": ("output=", "inputs=", "src="),
}
_USUAL_LABELS = ("output=", "input=", "")


def describe_call(call: Collective, rank: int, global_ranks: Sequence[int]) -> bytes:
    """Describe this rank's call. All the ranks' descriptions then go to `collective_mismatch`."""
    *labels, root_label = _LABELS.get(call.operation, _USUAL_LABELS)
    labelled = zip(labels, call.arguments, strict=True)
    shown = [label + _show(value) for label, value in labelled if value is not None]
    if call.op is not None:
        shown.append(f"op={ReduceOp(call.op).name}")
    if call.scan_sources == rank:
        shown.append("exclusive=True")
    if call.root is not None:
        shown.append(f"{root_label}{global_ranks[call.root]}")
    if call.is_from_callback:
        shown.append("from a callback that races with this group's other calls")
    return f"{call.operation}\0{', '.join(shown)}".encode()[:_LONGEST]


def collective_mismatch(
    where: str, global_ranks: Sequence[int], descriptions: Sequence[bytes]
) -> MismatchError:
    callers: dict[tuple[str, str], list[int]] = {}
    for rank, description in zip(global_ranks, descriptions, strict=True):
        operation, _, shown = description.decode(errors="replace").partition("\0")
        callers.setdefault((operation, shown), []).append(rank)
    one_operation = len({operation for operation, _ in callers}) == 1

    def tell(operation: str, shown: str, ranks: list[int]) -> str:
        if one_operation:
            return f"{name_ranks(ranks)} passed {shown}"
        return f"{name_ranks(ranks)} called {operation}" + (f"({shown})" if shown else "")

    odd_ones_first = sorted(callers.items(), key=lambda side: len(side[1]))
    sides = "; ".join(tell(*call, ranks) for call, ranks in odd_ones_first)
    advice = ", but what one rank sends is not what another expects" if len(callers) == 1 else ""
    return MismatchError(f"{where}: {sides}{advice}")


def message_mismatch(title: str, receive: Message, sender: int, receiver: int) -> MismatchError:
    if receive.dtype == PICKLED or receive.array is None:
        sent, call = ("an array", "recv") if receive.array is None else ("an object", "recv_value")
        return MismatchError(
            f"recv on {title}: rank {sender} sent {sent} with tag {receive.tag}, "
            f"so rank {receiver} must receive it with {call}"
        )
    return MismatchError(
        f"recv on {title}: rank {sender} sent {receive.size // max(receive.item_size, 1)} elements "
        f"of {_sent_dtype(receive)} with tag {receive.tag}, "
        f"but rank {receiver} expected {_show(receive.array)}"
    )


def _sent_dtype(receive: Message) -> str:
    if receive.dtype < len(ELEMENTS):
        return ELEMENTS[receive.dtype]
    with contextlib.suppress(TypeError, ValueError):  # as in `_show`
        expected = as_array(receive.array, "an array").dtype
        if dtypes.describe(expected).code == receive.dtype:
            return dtype_name(expected)
    return "another dtype"


def _show(value: Any) -> str:
    if type(value) is tuple:
        runs = [(text, len(list(run))) for text, run in itertools.groupby(map(_show, value))]
        return "[" + ", ".join(text if n == 1 else f"{n} x {text}" for text, n in runs) + "]"
    try:
        return describe(as_array(value, "an array"))
    except (TypeError, ValueError):  # such as a tensor that has been freed since the call
        return type(value).__name__
