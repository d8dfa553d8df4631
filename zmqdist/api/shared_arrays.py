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
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

import shm
from shm.arena import Arena
from shm.core import Mapping
from shm.dtypes import BFLOAT16
from zmqdist.api.groups import Group, default, find_for
from zmqdist.base.arrays import Array, as_array, dtype_name, is_tensor, usable_dtype
from zmqdist.base.units import GIB, format_bytes, to_whole, variable
from zmqdist.errors import DistBackendError, MismatchError, name_ranks
from zmqdist.process_group import checks
from zmqdist.process_group.member import Member
from zmqdist.process_group.object_exchange import all_gather
from zmqdist.process_group.single_host import SingleHostCommunicator
from zmqdist.serialization import regions
from zmqdist.serialization.definitions import PEER, Receiver
from zmqdist.serialization.shared_objects import Contents, Description

_ADDRESS_SPACE_FOR_ARENAS = 4096 * GIB  # each group maps those of all its ranks
_arenas: dict[int, Arena] = {}
_arena_locks: dict[int, threading.RLock] = {}
"""Both are by process id, since a forked child needs its own."""


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, memory: Any) -> Array:
        return np.ndarray(self.shape, usable_dtype(self.dtype), memory)


def share(array: Any, src: int = 0, group: Group = None) -> Any:
    """Copy an object's arrays into shared memory once, and let every process read that copy.

    Every rank of the group makes this call, and gets the object of rank `src`. In a process that
    has no group, the result reaches a pool's workers and launched ranks without a further copy.

    The memory is freed when the last view of it, in any process, has gone.

    Args:
        array: On `src`, anything that can be pickled: an array, a DataFrame, an Arrow table, a
            sparse matrix, a dict of arrays. The other ranks pass None.
        src: The global rank that has the object.
        group: The group to use; the default group if None.

    Returns:
        The object with read-only arrays, or None if this rank is not in the group. A tensor by
        itself comes back as a numpy array. Each process has its own copy of what is not an array,
        such as Python strings.

    Raises:
        DistBackendError: The arrays do not fit in shared memory, or the group spans hosts.
        PeerFailedError: A rank of the group has died or left.
        DistTimeoutError: A rank did not make the call in time.

    Example:
        >>> dist.share({"x": np.arange(4)} if dist.get_rank() == 0 else None)
        {'x': array([0, 1, 2, 3])}
    """
    if group is None and not default.usable:
        checks.group_rank((0,), "src", src, None)
        contents = _contents(array, PEER)
        with _nameless(contents.size) as fd:
            contents.write(fd)
            return contents.description.rebuild(fd, regions.map_region(fd, writable=False))
    if not (member := find_for("share", group)):
        return None
    root = checks.group_rank(member.global_ranks, "src", src, None)
    operation = f"share(src={src})"

    def task() -> list[Any]:
        packed: list[Contents] = []

        def describe() -> tuple[int, Description] | None:
            if root != member.rank:
                return None
            packed.append(_contents(array, member.job.receiver))
            return packed[0].size, packed[0].description

        size, description = _together(member, operation, describe)[root]
        with _segment(member, operation, size, root, lambda fd: packed[0].write(fd)) as fd:
            return [description.rebuild(fd, Mapping(fd, size, writable=False))]

    return _run(member, operation, task)[0]


def _contents(value: Any, receiver: Receiver) -> Contents:
    if value is None:
        raise TypeError("share: array is None on the rank that should have it; check src")
    if is_tensor(value):
        array = as_array(value, "share: array")
        value = array.view(usable_dtype(array.dtype))
    return Contents(value, receiver)


def shared_memory(member: Member, operation: str, contents: bytes) -> Mapping:
    """Writable memory that starts with these bytes. The ranks' operations must be equal."""

    def task() -> list[Mapping]:
        with _segment(member, operation, len(contents), 0, lambda fd: os.write(fd, contents)) as fd:
            return [Mapping(fd, len(contents))]

    memory: Mapping = _run(member, operation, task)[0]
    return memory


def empty_by_reference(shape: int | Iterable[int], dtype: Any) -> Any:
    """The `shared_empty` of a pool, and of `Ranks`."""
    layout = _layout("shared_empty", shape, dtype)
    with _nameless(layout.size) as fd:
        return layout.view(regions.map_region(fd, writable=True))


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
        with _segment(member, "shared_empty", layout.size, 0, lambda _: None) as fd:
            return layout.view(Mapping(fd, max(layout.size, 1)))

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
    layout = _layout("empty", shape, f"V{dtype.itemsize}" if is_torchs else dtype)
    try:
        memory = own_arena().allocate(layout.size)
    except OSError as error:
        raise _shortage(layout.size, error.strerror) from None
    if not is_torchs:
        return layout.view(memory)
    torch = sys.modules["torch"]
    storage = torch.from_numpy(memory).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, layout.shape)


def own_arena() -> Arena:
    """It is larger than all of shared memory, so that gaps between arrays rarely matter."""
    pid = os.getpid()
    with _arena_locks.setdefault(pid, threading.RLock()):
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
    return _Layout(dimensions + sample.shape[1:], sample.dtype)  # a dtype such as "3f4" adds axes


def _run(member: Member, operation: str, task: Callable[[], Any]) -> Any:
    """Run the task's collectives with no other collective of the group between them."""
    if not isinstance(member.communicator, SingleHostCommunicator):
        raise DistBackendError(
            f"{member.communicator.detector.title} spans hosts, so its ranks cannot share an array"
        )

    def returning_errors() -> Any:
        try:
            return task()
        except Exception as error:  # all ranks raise, or have finished, so the group lives
            return error

    return member.engine.run_task(operation, returning_errors, False)


@contextlib.contextmanager
def _nameless(size: int) -> Iterator[int]:
    with shm.Segment.create() as segment:
        segment.unlink()
        _reserve(segment, max(size, 1))
        yield segment.fileno()


@contextlib.contextmanager
def _segment(
    member: Member, operation: str, size: int, root: int, write: Callable[[int], object]
) -> Iterator[int]:
    """The descriptor of a new segment, once the root has called `write` with its own.

    The segment stays empty until its name is gone, so that no kill can strand its memory.
    """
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
                write(segments[0].fileno())

        stack.callback(shm.sweep)  # for a root that dies before we know the name
        name = _together(member, operation, create)[root]
        _together(member, operation, attach)
        _together(member, operation, fill)
        yield segments[0].fileno()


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
