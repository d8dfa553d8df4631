"""Sends a pickled object from one rank to another: its manifest first, and then each array."""

from __future__ import annotations

import os
import struct
from typing import Any

from zmqdist.process_group.member import Member
from zmqdist.serialization.manifest import read_manifest, to_parts
from zmqdist.serialization.pickling import Packed, unpack

_MANIFEST_TAG = -1  # users cannot pass a negative tag
_TAG = struct.Struct("<q")


def send(member: Member, packed: Packed, peer: int) -> None:
    manifest, *buffers = to_parts(packed)
    # A random tag keeps these buffers apart from those that another thread is sending.
    buffer_tag = -2 - int.from_bytes(os.urandom(7), "little")
    member.engine.send_bytes(_TAG.pack(buffer_tag) + manifest.tobytes(), peer, _MANIFEST_TAG)
    for buffer in buffers:
        member.engine.send_bytes(buffer, peer, buffer_tag)


def receive(member: Member, peer: int | None) -> tuple[int, Any]:
    """The sender's group rank, and its object."""
    peer, first = member.engine.recv_bytes(peer, _MANIFEST_TAG)
    (buffer_tag,) = _TAG.unpack_from(first.data)
    stream, lengths = read_manifest(first[_TAG.size :])
    return peer, unpack(stream, [member.engine.recv_bytes(peer, buffer_tag)[1] for _ in lengths])
