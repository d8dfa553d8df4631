"""Sends a pickled object from one rank to another.

An object without large arrays is one message, its pickle stream. Any other is a first message with
its manifest, and then one for each array.
"""

from __future__ import annotations

import os
import struct
from typing import Any

import numpy as np

from zmqdist.process_group.member import Member
from zmqdist.serialization.manifest import read_manifest, to_parts
from zmqdist.serialization.pickling import Packed, unpack

LIST_TAG = -1
"""For `send_object_list`. Users cannot pass a negative tag, and `tag=None` matches none."""

_HAS_MANIFEST = 0  # no pickle stream starts with this byte
_PREFIX = struct.Struct("<Bq")  # that byte, and the tag of the arrays


def send(member: Member, packed: Packed, peer: int, tag: int) -> None:
    if not packed[1]:
        member.engine.send_bytes(np.frombuffer(packed[0], np.uint8), peer, tag)
        return
    manifest, *buffers = to_parts(packed)
    # A random tag keeps these buffers apart from those that another thread is sending.
    buffer_tag = LIST_TAG - 1 - int.from_bytes(os.urandom(7), "little")
    first = _PREFIX.pack(_HAS_MANIFEST, buffer_tag) + manifest.tobytes()
    member.engine.send_bytes(first, peer, tag)
    for buffer in buffers:
        member.engine.send_bytes(buffer, peer, buffer_tag)


def receive(member: Member, peer: int | None, tag: int | None) -> tuple[int, Any]:
    """The sender's group rank, and its object."""
    peer, first = member.engine.recv_bytes(peer, tag)
    if first.data[0] != _HAS_MANIFEST:
        return peer, unpack(first.data)
    _, buffer_tag = _PREFIX.unpack_from(first.data)
    stream, lengths = read_manifest(first[_PREFIX.size :])
    return peer, unpack(stream, [member.engine.recv_bytes(peer, buffer_tag)[1] for _ in lengths])
