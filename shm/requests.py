"""What an engine's hooks may know about a request. Ranks here are group ranks."""

from typing import Any

from shm import _core

ANY_TAG = -(2**63)
"""The `tag` of a receive that takes any, until it has been matched."""


class _Details:
    operation: str
    hooks: Any
    """Those of the request's engine."""
    has_begun: bool
    """A collective begins when it reaches the head of the queue."""
    is_done: bool
    is_suspended: bool
    """Its next step needs Python, and no thread has begun that step."""
    size: int
    """The payload's bytes. A collective has them once it has succeeded."""
    started_ns: int
    finished_ns: int
    """These two are on the monotonic clock, and kept only by a traced engine."""

    def __init__(self, **fields: Any) -> None:
        vars(self).update(fields)


class Collective(_Details):
    number: int
    """Counts the group's collectives from 1, once this one has begun."""
    is_from_callback: bool
    """A callback of a message, or of another group's work, has started it."""
    is_step: bool
    """A task or a `swap`, which has no number of its own."""
    arguments: tuple[Any, Any]
    """The output and the input: each an array, a tuple of arrays, or None."""
    op: int | None
    root: int | None
    element: int
    """An index in `dtypes.ELEMENTS`."""
    signature: int
    """Equal on all ranks if their calls fit together."""
    balance: int
    """Sums to zero over all ranks, modulo 2**64, if each piece is what its receiver expects."""
    largest: int
    """The bytes in the largest piece: this rank's at first, and any rank's once they agree."""
    timeout: float | None
    deadline: float | None
    """The call's own timeout, if it has one, and when that ends on the monotonic clock."""
    transport: int | None
    scan_sources: int | None
    """In a scan: how many ranks, from the first, this rank's result combines."""
    waits: tuple[float, ...]
    """In a traced engine, entry i is the time waited in rounds at which rank i arrived last."""


class Message(_Details):
    """For a receive that has been matched, the fields describe what was sent."""

    peer: int | None
    tag: int
    array: Any
    dtype: int
    """A `code` as in `dtypes.Description`."""
    item_size: int
    serial: int
    """Identifies a payload that travels through a socket."""
    awaits_socket: bool
    """A receive whose header has come, and whose payload is on its way through a socket."""
    direct_method: int
    """1 if the receiver reads the payload from the sender's arena, 2 if through the kernel."""


def details(request: _core.Request) -> Collective | Message:
    is_collective, own, common = _core.details(request)
    return (Collective if is_collective else Message)(**own, **common)


def collective(request: _core.Request) -> Collective:
    found = details(request)
    assert isinstance(found, Collective)
    return found


def message(request: _core.Request) -> Message:
    found = details(request)
    assert isinstance(found, Message)
    return found
