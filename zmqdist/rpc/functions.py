"""Handlers that answer later."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

__all__ = ["async_execution"]


class Later(NamedTuple):
    """A handler's answer will be this future's."""

    future: Any


def async_execution(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a function that returns a future. Its caller gets the future's value, and no thread
    waits meanwhile::

        @rpc.functions.async_execution
        def relay(x):
            return rpc.rpc_async("other", square, (x,))
    """

    @functools.wraps(fn)
    def marked(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    marked.__dict__["_answers_later"] = True
    return marked


def run(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    result = function(*args, **kwargs)
    if getattr(function, "_answers_later", False) is not True:
        return result
    if not hasattr(result, "add_done_callback"):
        raise TypeError(
            f"an async_execution function must return a Future, not {type(result).__name__}"
        )
    return Later(result)
