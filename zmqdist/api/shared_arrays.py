"""Arrays in shared memory, which last as long as any view of them does."""

from __future__ import annotations

import contextlib
import math
import mmap
import operator
import os
import resource
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

import shm
from shm.arena import Arena
from shm.dtypes import BFLOAT16
from zmqdist.api.groups import Group, find_for
from zmqdist.base.arrays import Array, as_array, dtype_name
from zmqdist.base.units import GIB, format_bytes, to_whole, variable
from zmqdist.errors import DistBackendError, MismatchError, name_ranks
from zmqdist.process_group import checks
from zmqdist.process_group.member import Member
from zmqdist.process_group.object_exchange import all_gather
from zmqdist.process_group.single_host import SingleHostCommunicator

_Layout = tuple[tuple[int, ...], np.dtype[Any]]
_ADDRESS_SPACE_FOR_ARENAS = 4096 * GIB  # each group maps those of all its ranks
_arenas: dict[int, Arena] = {}
"""By process id, since a forked child needs its own."""
_arenas_lock = threading.RLock()


def share(array: Any, src: int = 0, group: Group = None) -> Any:
    """Copy an array of rank `src` into shared memory once, and let every rank read that copy.

    The memory is freed when the last view of it, in any rank, has gone.

    Args:
        array: On `src`, an array or CPU tensor. The other ranks pass None.
        src: The global rank that has the array.
        group: The group to use; the default group if None.

    Returns:
        A read-only numpy array, or None if this rank is not in the group.

    Raises:
        DistBackendError: The array does not fit in shared memory, or the group spans hosts.
        PeerFailedError: A rank of the group has died or left.
        DistTimeoutError: A rank did not make the call in time.

    Example:
        >>> dist.share(np.arange(4) if dist.get_rank() == 0 else None)
        array([0, 1, 2, 3])
    """
    if not (member := find_for("share", group)):
        return None
    root = checks.group_rank(member.global_ranks, "src", src, None)
    operation = f"share(src={src})"

    def task() -> Array:
        def look() -> _Layout | None:
            source = as_array(array, "share: array") if root == member.rank else None
            return None if source is None else (source.shape, source.dtype)

        layout = _together(member, operation, look)[root]
        return _map(member, operation, layout, root, source=array, writable=False)

    return _run(member, operation, task)


def shared_empty(shape: int | Iterable[int], dtype: Any, group: Group = None) -> Any:
    """Make one writable array in shared memory, which every rank of the group maps.

    It starts filled with zeros. Put a `barrier` between one rank's writes and another's reads.

    Args:
        shape: The array's shape, which must be the same on every rank.
        dtype: A numpy or torch dtype, or its name.
        group: The group to use; the default group if None.

    Returns:
        A numpy array, or None if this rank is not in the group.

    Raises:
        MismatchError: The ranks asked for different shapes or dtypes.
        DistBackendError: The array does not fit in shared memory, or the group spans hosts.
        PeerFailedError: A rank of the group has died or left.
        DistTimeoutError: A rank did not make the call in time.

    Example:
        >>> flags = dist.shared_empty(dist.get_world_size(), "float64")
        >>> flags[dist.get_rank()] = 1
        >>> dist.barrier()  # on two ranks
        >>> flags
        array([1., 1.])
    """
    if not (member := find_for("shared_empty", group)):
        return None
    layout = _layout("shared_empty", shape, dtype)

    def task() -> Array:
        layouts = all_gather(member, "shared_empty", layout)
        if any(other != layout for other in layouts):
            asked = zip(member.global_ranks, layouts, strict=True)
            sides = [f"rank {rank} asked for {dtype_name(d)}{list(s)}" for rank, (s, d) in asked]
            raise MismatchError(f"shared_empty: {'; '.join(sides)}")
        return _map(member, "shared_empty", layout, 0, source=None, writable=True)

    return _run(member, "shared_empty", task)


def empty(shape: int | Iterable[int], dtype: Any = "float64") -> Any:
    """Make an array of this rank's own, in memory that the other ranks can reach directly.

    Large collectives and messages on such arrays, or on contiguous parts of them, are faster, and
    give the same results. This call is local, and needs no group. The memory is freed with the
    array's last view. A forked child shares it, instead of getting a copy.

    Args:
        shape: The array's shape.
        dtype: A numpy dtype or its name; or a torch dtype, to get a tensor.

    Returns:
        A numpy array or a CPU tensor, whose contents are not defined.

    Raises:
        DistBackendError: The array does not fit in shared memory.

    Example:
        >>> gradients = dist.empty(100_000, "float32")
        >>> gradients[:] = 1
        >>> dist.all_reduce(gradients)  # on two ranks
        >>> float(gradients[0])
        2.0
    """
    is_torchs = type(dtype).__module__ == "torch"
    dimensions, known = _layout("empty", shape, f"V{dtype.itemsize}" if is_torchs else dtype)
    size = math.prod(dimensions) * known.itemsize
    try:
        memory = _arena(os.getpid()).allocate(size)
    except OSError as error:
        raise _shortage(size, error.strerror) from None
    if not is_torchs:
        return _usable(np.ndarray(dimensions, known, buffer=memory))
    torch = sys.modules["torch"]
    storage = torch.from_numpy(memory).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, dimensions)


def _arena(pid: int) -> Arena:
    """It is larger than all of shared memory, so that gaps between arrays rarely matter."""
    with _arenas_lock:
        if pid not in _arenas:
            ranks = to_whole(variable("LOCAL_WORLD_SIZE") or "1", "LOCAL_WORLD_SIZE")
            machine = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
            size = min(2 * machine, _ADDRESS_SPACE_FOR_ARENAS // max(ranks, 1))
            limit = resource.getrlimit(resource.RLIMIT_AS)[0]
            _arenas[pid] = Arena(size if limit < 0 else min(size, limit // (2 * max(ranks, 2))))
        return _arenas[pid]


def _layout(operation: str, shape: int | Iterable[int], dtype: Any) -> _Layout:
    dimensions = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    if any(length < 0 for length in dimensions):
        raise ValueError(f"{operation}: the shape {dimensions} has a negative length")
    name = str(dtype).removeprefix("torch.")
    known = BFLOAT16 if name == "bfloat16" else np.dtype(name if name != str(dtype) else dtype)
    sample = as_array(np.empty(0, known), f"{operation}: the array")
    return dimensions + sample.shape[1:], sample.dtype  # a dtype such as "3f4" adds axes


def _run(member: Member, operation: str, task: Callable[[], Array]) -> Any:
    """Run the task's collectives with no other collective of the group between them."""
    if not isinstance(member.communicator, SingleHostCommunicator):
        raise DistBackendError(
            f"{member.communicator.detector.title} spans hosts, so its ranks cannot share an array"
        )

    def returning_errors() -> Array | Exception:
        try:
            return task()
        except (
            DistBackendError,
            TypeError,
            ValueError,
        ) as error:  # all ranks raise, so the group lives
            return error

    return member.engine.run_task(operation, returning_errors, False)


def _map(
    member: Member, operation: str, layout: _Layout, root: int, source: Any, writable: bool
) -> Array:
    """The segment stays empty until its name is gone, so that no kill can strand its memory."""
    size = math.prod(layout[0]) * layout[1].itemsize
    is_root = root == member.rank
    with contextlib.ExitStack() as stack:
        segments: list[shm.Segment] = []

        def create() -> str | None:
            if is_root:
                segments.append(stack.enter_context(shm.Segment.create()))
            return segments[0].name if is_root else None

        def attach() -> None:
            if not is_root:
                segments.append(stack.enter_context(shm.Segment.attach(name)))

        def fill() -> None:
            segments[0].unlink()
            if is_root:
                _reserve(segments[0], max(size, 1))
                if source is not None:
                    _view(segments[0], layout, True)[...] = as_array(source, "share: array")

        stack.callback(shm.sweep)  # for a root that dies before we know the name
        name = _together(member, operation, create)[root]
        _together(member, operation, attach)
        _together(member, operation, fill)
        return _usable(_view(segments[0], layout, writable))


def _reserve(segment: shm.Segment, size: int) -> None:
    with contextlib.suppress(OSError):
        if size <= shm.free_bytes():
            segment.reserve(0, size)
            return
    raise _shortage(size)


def _shortage(size: int, reason: str | None = None) -> DistBackendError:
    free = shm.free_bytes()
    problem = f"this process has {format_bytes(free)} free; in Docker, raise --shm-size or --memory"
    return DistBackendError(
        f"the array needs {format_bytes(size)} ({size:,} bytes) of shared memory, but "
        + (f"that failed: {reason}" if reason and size < free else problem)
    )


def _view(segment: shm.Segment, layout: _Layout, writable: bool) -> Array:
    memory = np.frombuffer(segment.map(writable=writable), np.uint8)  # this keeps it mapped
    return np.ndarray(*layout, buffer=memory)


def _usable(array: Array) -> Array:
    """With ml_dtypes, numpy can compute with bfloat16 and not only hold it."""
    with contextlib.suppress(ImportError):
        if array.dtype == BFLOAT16:
            import ml_dtypes

            array = array.view(ml_dtypes.bfloat16)
    return array


def _together(member: Member, operation: str, step: Callable[[], Any]) -> list[Any]:
    """Every rank's result of a step. If it raises on one rank, it raises on all."""
    outcome: tuple[Any, str | None]
    try:
        outcome, error = (step(), None), None
    except Exception as raised:
        outcome, error = (None, str(raised)), raised
    outcomes = all_gather(member, operation, outcome)
    if isinstance(error, TypeError | ValueError):
        raise error
    for name, (_, problem) in zip(member.global_ranks, outcomes, strict=True):
        if problem is not None:
            raise DistBackendError(
                f"{operation} failed on {name_ranks([name])}: {problem}"
            ) from error
    return [result for result, _ in outcomes]
