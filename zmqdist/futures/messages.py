"""What the caller sends to a worker: an order for each batch, as a pickle of built-in values.

One byte on the worker's channel announces the order, and brings the descriptors that it needs. The
order itself lies in the batch's journal, or comes through ZeroMQ if it is too long for that. A
worker sends nothing through ZeroMQ but its greeting, and outcomes that shared memory cannot hold.
"""

from __future__ import annotations

import os
import pickle
from typing import Any

import msgspec

from zmqdist.serialization import frame
from zmqdist.serialization.pickling import Packed

JOURNALS = 2
"""A worker has one for the batch that it is running, and one for the next."""

STOP = JOURNALS + 1
"""A byte on the channel. Any other is the number of a batch's journal, counted from 1."""

RECEIVED = b"received"
"""A whole ZeroMQ message. It answers an outcome, which can then no longer be lost in a crash."""

END = b"."
"""The last frame of any other message. One that lacks it was interrupted, and is dropped."""

EACH_TASK, EACH_BATCH, ONE = range(3)
"""A function that has state is copied for each task, so that batching cannot change a result."""

LoanPart = tuple[str, list[int], int, bool]
"""A loan's name and lengths, the index of its descriptor, and whether other tasks read it too."""

Pickled = list[Any]
"""A stream, its buffers in parts, and the indices of the descriptors that it refers to.

Each part is a `LoanPart` or a list of buffers. If the stream is None, it is the last buffer.
"""


class Order(msgspec.Struct):
    """One batch of tasks."""

    tracker: int | None
    folder: str | None
    """The caller's current one, if that has changed."""
    news: list[tuple[tuple[Any, ...], list[Pickled]]]
    """Updates to the globals, each with its deliveries; see serialization/kept_globals.py."""
    function: Pickled | None
    """None if each task is a function with its positional and keyword arguments."""
    copies: int
    """Of the function: `EACH_TASK`, `EACH_BATCH` or `ONE`."""
    has_tuples: bool
    """Each task is a tuple of arguments, and not the only one."""
    has_payloads: bool
    """Some tasks are `Pickled`. The others consist of constants."""
    tasks: list[Any]


def encode(order: Order) -> Packed:
    buffers: list[pickle.PickleBuffer] = []
    stream = pickle.dumps(msgspec.structs.astuple(order), 5, buffer_callback=buffers.append)
    return stream, [buffer.raw() for buffer in buffers]


def from_journal(data: bytes) -> Order:
    return Order(*frame.load(data))


def from_message(frames: list[memoryview]) -> Order:
    return Order(*pickle.loads(frames[0], buffers=frames[1:-1]))


def greeting(first_journal: int) -> bytes:
    """A worker makes itself known by a file that only it has been given."""
    return b"%d" % os.fstat(first_journal).st_ino
