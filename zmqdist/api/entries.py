"""Lets the usual call of a public function skip its Python frame."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from shm.core import Entry
from zmqdist.api.groups import default

F = TypeVar("F", bound=Callable[..., Any])


def passes_on(*parameters: str, writes: str | None = "") -> Callable[[F], F]:
    """For a function that passes these parameters to its engine's method of the same name.

    If all its other parameters have their defaults, C makes that call for it. `writes` names the
    parameter that gets the result, if any; with None, `torch.compile` cannot record the call.
    """

    def decorate(function: Any) -> Any:
        code, keywords = function.__code__, function.__kwdefaults__ or {}
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        defaults = (*function.__defaults__, *keywords.values())
        entry: Any = Entry(
            function, default, names, code.co_argcount, defaults, function.__name__, parameters
        )
        functools.update_wrapper(entry, function)
        entry.call_form = function.__name__, names, writes
        return entry

    return cast("Callable[[F], F]", decorate)


def _call(entry: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`torch.compile` follows this, since it cannot follow C."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.compiler.is_dynamo_compiling():
        from zmqdist.api import compiled

        return compiled.record(entry, args, kwargs)
    return entry(*args, **kwargs)


Entry.set_call_method(_call)
