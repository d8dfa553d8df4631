"""Lets a handler return a future, so that no thread waits for its result."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from zmqdist.base.error_classes import also_as

__all__ = ["async_execution"]


class DeferredResult(NamedTuple):
    """Returned by a handler whose reply is to be this future's value, once it has one."""

    future: Any


def async_execution(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a function that returns a future, so that an RPC to it gives that future's value.

    No thread on the callee waits for the future meanwhile.

    Args:
        fn: A function or method that returns a `Future`.

    Returns:
        The marked function.

    Example:
        >>> @rpc.functions.async_execution
        ... def relay(x):
        ...     return rpc.rpc_async("worker0", pow, (x, 2))
        >>> rpc.rpc_sync("worker1", relay, (3,))
        9
    """

    @functools.wraps(fn)
    def marked(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    marked.__dict__["_answers_later"] = True
    return marked


def run(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call a handler. The future of one that is marked comes back as a `DeferredResult`."""
    result = function(*args, **kwargs)
    if getattr(function, "_answers_later", False) is not True:
        return result
    if not hasattr(result, "add_done_callback"):
        problem = f"an async_execution function must return a Future, not {type(result).__name__}"
        raise also_as(RuntimeError, TypeError(problem))
    return DeferredResult(result)
