"""Importing this lets code under `numba.njit` call seven of zmqdist's functions.

They are `get_rank`, `get_world_size`, `barrier`, `all_reduce`, `broadcast`, `send` and `recv`, on
the default group. Compiled code calls the very functions that Python does, so they check the same
things and raise the same errors.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import llvmlite.binding
import numpy as np
from llvmlite import ir
from numba.core import cgutils, errors, types
from numba.core.pythonapi import PythonAPI
from numba.extending import intrinsic, overload

import zmqdist

_Base: Any = PythonAPI
_RESULTS = {
    "get_rank": types.int64,
    "get_world_size": types.int64,
    "barrier": types.none,
    "all_reduce": types.none,
    "broadcast": types.none,
    "send": types.none,
    "recv": types.int64,
}


class _Python(_Base):  # type: ignore[misc]
    """numba unpickles `np.ndarray` for each array that it passes to Python, which takes longer than
    a small call does. This gives it that class directly."""

    def serialize_object(self, value: Any) -> Any:
        return value if value is np.ndarray else super().serialize_object(value)

    def unserialize(self, serialized: Any) -> Any:
        if serialized is not np.ndarray:
            return super().unserialize(serialized)
        self.incref(kind := self.symbol("ndarray"))
        return kind

    def symbol(self, name: str) -> Any:
        """With a symbol in place of an address, the compiled code can be cached."""
        module, name = self.builder.module, f"zmqdist_{name}"
        return module.globals.get(name) or ir.GlobalVariable(module, self.pyobj.pointee, name)


llvmlite.binding.add_symbol("zmqdist_ndarray", id(np.ndarray))


def _caller_of(name: str) -> Any:
    """An intrinsic that calls the function with a tuple's items, and passes on its exception."""
    result_type = _RESULTS[name]
    llvmlite.binding.add_symbol(f"zmqdist_{name}", id(getattr(zmqdist, name)))

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        python = _Python(context, builder)
        state = python.gil_ensure()
        pairs = zip(signature.args[0], cgutils.unpack_tuple(builder, values[0]), strict=True)
        objects = [_box(context, builder, python, *pair) for pair in pairs]
        result = python.call_function_objargs(python.symbol(name), objects)
        for each in objects:
            python.decref(each)
        with cgutils.if_unlikely(builder, cgutils.is_null(builder, result)):
            python.gil_release(state)
            context.call_conv.return_exc(builder)
        is_number = result_type is types.int64
        value = python.long_as_longlong(result) if is_number else context.get_dummy_value()
        python.decref(result)
        python.gil_release(state)
        return value

    return intrinsic(lambda _, arguments: (result_type(arguments), generate))


def _box(context: Any, builder: Any, python: Any, kind: Any, value: Any) -> Any:
    if isinstance(kind, types.IntEnumMember):
        kind = kind.dtype
    context.nrt.incref(builder, kind, value)  # boxing takes a reference
    return python.from_native_value(kind, value, context.get_env_manager(builder))


def _register(name: str, implement: Callable[[Any], Callable[..., Any]]) -> None:
    implementation = implement(_caller_of(name))
    parameters = inspect.signature(implementation)

    @functools.wraps(implementation)
    def choose(*args: Any, **kwargs: Any) -> Any:
        if parameters.bind(*args, **kwargs).arguments.get("group") not in (None, types.none):
            raise errors.TypingError(f"in compiled code, {name} works on the default group only")
        return implementation

    overload(getattr(zmqdist, name))(choose)


_SUM = zmqdist.ReduceOp.SUM
_register("get_rank", lambda call: lambda: call((None,)))
_register("get_world_size", lambda call: lambda: call((None,)))
_register("barrier", lambda call: lambda: call((None,)))
_register("all_reduce", lambda call: lambda tensor, op=_SUM: call((tensor, op)))
_register("broadcast", lambda call: lambda tensor, src: call((tensor, src)))
_register(
    "send", lambda call: lambda tensor, dst, group=None, tag=0: call((tensor, dst, None, tag))
)
_register(
    "recv", lambda call: lambda tensor, src=None, group=None, tag=0: call((tensor, src, None, tag))
)
