"""Sends an object from one rank to another.

An object is one message, so it arrives whole or not at all. That holds a plain value in marshal's
format, or else the pickle stream alone if there are no large arrays, or else a frame.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from shm.core import Engine, Request, encode_plain
from zmqdist.base.arrays import Array
from zmqdist.serialization import frame
from zmqdist.serialization.definitions import Receiver
from zmqdist.serialization.pickling import pack, unpack

_COPY_SMALLER_BY = 16  # such an array is copied, so that keeping it does not keep the whole message


def encode(receiver: Receiver, value: Any) -> Any:
    """What `Engine.send_object` takes."""
    if plain := encode_plain(value):
        return plain
    packed = pack(value, receiver)
    return frame.parts_of(packed) if packed[1] else packed[0]


def encode_whole(receiver: Receiver, value: Any) -> bytes:
    """The same as one copy, which later changes to the value's arrays do not reach."""
    data = encode(receiver, value)
    return data if type(data) is bytes else b"".join(data)


def decode(received: Any, taken: list[Request]) -> Any:
    """The object in what `Engine.recv_object` has returned.

    A signal handler may raise at any point until the public function has returned. So that function
    catches whatever is raised, and passes the list `taken` to `put_back`.
    """
    if type(received) is not np.ndarray:
        return received
    try:
        return _unpack(received)
    except BaseException as error:
        if not isinstance(error, KeyboardInterrupt) and _is_unreadable(received):
            taken.clear()
        raise


def put_back(engine: Engine[Any], taken: list[Request]) -> None:
    while taken:
        engine.put_back(taken.pop())


def _is_unreadable(message: Array) -> bool:
    """If a signal handler was the cause of an error, a second attempt succeeds."""
    try:
        _unpack(message)
    except BaseException as error:
        return not isinstance(error, KeyboardInterrupt)
    return False


def _unpack(message: Array) -> Any:
    if message.data[0] != frame.FIRST_BYTE:
        return unpack(message.data)
    stream, buffers = frame.read_frame(message)
    least = len(message) // _COPY_SMALLER_BY
    return unpack(stream, [each.copy() if len(each) < least else each for each in buffers])
