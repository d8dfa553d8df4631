"""Connects torch's dispatcher to the backend in torch 2.13, whose C++ cannot call a Python backend.

The profiler, dispatch modes such as `CommDebugMode`, and meta and fake tensors all act in the
dispatcher. For the length of one call, a mode below the program's own takes the collective that
comes out of it, and gives that to the backend.
"""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch

from zmqdist.private.torch import BottomMode, dispatches_in_python, is_faking, schema_of
from zmqdist.torch_backend.backend import Backend, CallOptions

_METHODS = {
    "c10d::_allgather_base_": "all_gather_single",
    "c10d::_reduce_scatter_base_": "reduce_scatter_single",
    "c10d::allgather_": "allgather",
    "c10d::allgather_coalesced_": "allgather_coalesced",
    "c10d::allgather_into_tensor_coalesced_": "all_gather_single_coalesced",
    "c10d::allreduce_": "allreduce",
    "c10d::allreduce_coalesced_": "allreduce_coalesced",
    "c10d::alltoall_": "alltoall",
    "c10d::alltoall_base_": "all_to_all_single",
    "c10d::barrier": "barrier",
    "c10d::broadcast_": "broadcast",
    "c10d::gather_": "gather",
    "c10d::monitored_barrier_": "monitored_barrier",
    "c10d::recv_": "recv",
    "c10d::recv_any_source_": "recv_anysource",
    "c10d::reduce_": "reduce",
    "c10d::reduce_scatter_": "reduce_scatter",
    "c10d::reduce_scatter_tensor_coalesced_": "reduce_scatter_single_coalesced",
    "c10d::scatter_": "scatter",
    "c10d::send": "send",
}
_UNUSED = ("process_group", "sparse_indices", "root_tensor", "device_ids", "wait_all_ranks")
_ReduceOp: Any = torch.distributed.ReduceOp
_OPS = {kind.value: kind for kind in _ReduceOp.RedOpType.__members__.values()}


def is_ordinary(value: Any) -> bool:
    """Whether no tensor in these nested lists is on the meta device or handles its own dispatch."""
    if isinstance(value, list | tuple):
        return all(map(is_ordinary, value))
    return not isinstance(value, torch.Tensor) or not (value.is_meta or dispatches_in_python(value))


class BackendMode(BottomMode):
    """Inside its `with` block, the collectives that reach the dispatcher's end go to `backend`."""

    def __init__(self, backend: Backend) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._backend = backend
        self._work: Any = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and not is_faking():
            return NotImplemented  # a tensor subclass goes first, and may come back with its data
        schema = schema_of(func)
        method = _METHODS.get(schema.name)
        if method is None or not is_ordinary(args) or is_faking():
            return func(*args, **kwargs or {})
        names = (argument.name for argument in schema.arguments)
        given = dict(zip(names, args, strict=False), **kwargs or {})
        # C++ holds only its own half of the work, so the Python half is kept alive here.
        self._work = _call(getattr(self._backend, method), given)
        if self._work is None:
            return None
        return (args[0], self._work.boxed()) if len(schema.returns) == 2 else self._work.boxed()


def _call(method: Callable[..., Any], given: dict[str, Any]) -> Any:
    """Call the backend's method with an operator's arguments, which `given` holds by name."""
    if "device_ids" in given:  # a barrier's tensor is there only to pick the device
        del given["tensor"]
    op = given.pop("reduce_op", None)
    options = CallOptions(
        _ReduceOp.SUM if op is None else _OPS[op.op()],
        given.pop("root_rank", 0),
        given.pop("async_op", True),
        timedelta(milliseconds=given.pop("timeout", -1)),
    )
    arguments = [value for name, value in given.items() if name not in _UNUSED]
    return method(*arguments) if "tag" in given else method(*arguments, options)
