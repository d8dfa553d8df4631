"""A function and its arguments, on their way to the ranks; and running them there."""

from __future__ import annotations

import io
import os
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from zmqdist.closures import ClosurePickler


class Task(NamedTuple):
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    with_group: bool
    """If false, the function gets the rank as its first argument instead."""
    with_result: bool = True


class _Inheritance:
    """Lets multiprocessing's queues and locks be pickled, as they can be for its own children."""

    def __init__(self) -> None:
        self.fds: list[int] = []

    def duplicate_for_child(self, fd: int) -> int:
        self.fds.append(fd)
        return fd

    class DupFd(int):
        def detach(self) -> int:
            return int(self)


class _Pickler(ClosurePickler):
    """Adds multiprocessing's own rules, without which a pipe would travel as a mere number."""

    def reducer_override(self, value: Any) -> Any:
        reduction = sys.modules.get("multiprocessing.reduction")
        reducer = reduction and reduction.ForkingPickler._extra_reducers.get(type(value))
        if reducer and type(value) not in self.dispatch_table and not _is_private_tensor(value):
            return reducer(value)
        return super().reducer_override(value)


def _is_private_tensor(value: Any) -> bool:
    """torch's rules would move it to shared memory, where the ranks' writes would collide."""
    is_shared = getattr(getattr(value, "_untyped_storage", value), "is_shared", None)
    return is_shared is not None and not is_shared()


def pack(task: Task) -> tuple[bytes, list[int]]:
    """The pickle, and the descriptors that the ranks must inherit for it."""
    inheritance = _Inheritance()
    context = sys.modules.get("multiprocessing.context")
    if context:
        context.set_spawning_popen(inheritance)
    try:
        file = io.BytesIO()
        _Pickler(file).dump(task)
        return file.getvalue(), inheritance.fds
    except Exception as error:
        raise TypeError(f"the function or its arguments cannot be pickled: {error}") from error
    finally:
        if context:
            context.set_spawning_popen(None)


def run(packed: bytes) -> bytes:
    """In a rank. Returns the pickled result."""
    function, args, kwargs, with_group, with_result = pickle.loads(packed)
    _adopt_main(function)
    if not with_group:
        result = function(int(os.environ["RANK"]), *args, **kwargs)
        return pickle.dumps((pickle.dumps(result if with_result else None), []))

    from zmqdist.api.groups import init_process_group
    from zmqdist.pickling import pack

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
