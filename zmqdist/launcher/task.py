"""A function and its arguments, on their way to the ranks; and running them there."""

from __future__ import annotations

import os
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from zmqdist.launcher import inheritance


class Task(NamedTuple):
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    with_group: bool
    """If false, the function gets the rank as its first argument instead."""
    with_result: bool = True


def pack(task: Task) -> tuple[bytes, list[int]]:
    """The pickle, and the descriptors that the ranks must inherit for it."""
    for argument in (*task.args, *task.kwargs.values()):
        if type(argument) in inheritance.MADE_AFRESH:
            raise TypeError(
                f"{argument!r} cannot be pickled, since it works within one process only; "
                "pass one of multiprocessing's locks instead"
            )
    try:
        return inheritance.dumps(task)
    except Exception as error:
        raise TypeError(f"the function or its arguments cannot be pickled: {error}") from error


def run(packed: bytes) -> bytes:
    """In a rank. Returns the pickled result."""
    function, args, kwargs, with_group, with_result = inheritance.loads(packed)
    _adopt_main(function)
    if not with_group:
        result = function(int(os.environ["RANK"]), *args, **kwargs)
        return pickle.dumps((pickle.dumps(result if with_result else None), []))

    from zmqdist.api.groups import init_process_group
    from zmqdist.serialization.pickling import pack

    init_process_group()
    stream, buffers = pack(function(*args, **kwargs), same_program=True)
    return pickle.dumps((stream, [bytearray(buffer) for buffer in buffers]), 5)


def result_of(packed: bytes) -> Any:
    stream, buffers = pickle.loads(packed)
    return pickle.loads(stream, buffers=buffers)


class _Main:
    __spec__ = None


def _adopt_main(function: Callable[..., Any]) -> None:
    """Make the globals that came with a function from the launcher's `__main__` this rank's own.

    The ranks can then send each other its classes and functions by name.
    """
    namespace = getattr(function, "__globals__", {})
    if namespace.get("__name__") == "__main__":
        main = _Main()
        main.__dict__ = namespace
        namespace.setdefault("__file__", "<launched>")
        sys.modules["__main__"] = main  # type: ignore[assignment]
    if sys.version_info >= (3, 14):
        _fork_by_default()


def _fork_by_default() -> None:
    """Python 3.14's usual way to start a process runs `__main__`'s file again, which may be missing
    or may launch the job once more. The function can still choose another way."""
    import multiprocessing

    default: Any = multiprocessing.context._default_context
    default._default_context = multiprocessing.get_context("fork")
