"""Collectives on Python objects. They use pickle, so the ranks must trust each other.

Arrays and tensors inside an object travel apart from its pickle, and only their own elements do.
If one rank's object cannot be pickled, every rank raises `DistBackendError`.
"""

from __future__ import annotations

import os
import struct
from typing import Any

from zmqdist.api.groups import Group, find_for
from zmqdist.errors import DistBackendError, MismatchError
from zmqdist.process_group import checks
from zmqdist.process_group.group import ProcessGroup
from zmqdist.process_group.object_exchange import NOTHING, all_gather, all_to_all, broadcast
from zmqdist.serialization.pickling import pack, unpack

_MANIFEST_TAG = -1  # no caller can use a negative tag
_MANIFEST = struct.Struct("<qQ")  # the tag and the number of the buffers that follow


def all_gather_values(obj: Any, group: Group = None) -> list[Any]:
    """Every rank's object, in rank order: `losses = dist.all_gather_values(loss)`."""
    found = find_for("all_gather_values", group)
    return all_gather(found, "all_gather_values", obj) if found else []


def broadcast_value(obj: Any, src: int = 0, group: Group = None) -> Any:
    """A private copy of `src`'s object, on every rank: `config = dist.broadcast_value(config)`."""
    if not (found := find_for("broadcast_value", group)):
        return None
    root, _ = _root(found, "src", src, None)
    return broadcast(found, f"broadcast_value(src={src})", obj, root, keep_own=True)


def all_gather_object(object_list: list[Any], obj: Any, group: Group = None) -> None:
    """Put rank i's object in `object_list[i]` on every rank."""
    if found := find_for("all_gather_object", group):
        _check_list(object_list, "object_list", found.size())
        object_list[: found.size()] = all_gather(found, "all_gather_object", obj)


def broadcast_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Group = None,
    device: object = None,
    group_src: int | None = None,
) -> None:
    """Replace the entries of everybody's list with those of `src` (0 unless given)."""
    if not (found := find_for("broadcast_object_list", group)):
        return
    _check_list(object_list, "object_list", 0)
    root, mine = _root(found, "src", src, group_src)
    operation = (
        f"broadcast_object_list({len(object_list)} objects, src={found._global_ranks[root]})"
    )
    received = broadcast(found, operation, list(object_list), root, keep_own=False)
    if not mine:
        object_list[:] = received


def gather_object(
    obj: Any,
    object_gather_list: list[Any] | None = None,
    dst: int | None = None,
    group: Group = None,
    group_dst: int | None = None,
) -> None:
    """Put rank i's object in `object_gather_list[i]` on `dst` (0 unless given)."""
    if not (found := find_for("gather_object", group)):
        return
    root, mine = _root(found, "dst", dst, group_dst)
    if mine:
        _check_list(object_gather_list, "object_gather_list", found.size())
    outgoing = [obj if rank == root else NOTHING for rank in range(found.size())]
    received = all_to_all(found, f"gather_object(dst={found._global_ranks[root]})", outgoing)
    if mine and object_gather_list:
        object_gather_list[: found.size()] = received


def scatter_object_list(
    scatter_object_output_list: list[Any],
    scatter_object_input_list: list[Any] | None = None,
    src: int | None = None,
    group: Group = None,
    group_src: int | None = None,
) -> None:
    """Put entry i of `src`'s input list first in rank i's output list."""
    if not (found := find_for("scatter_object_list", group)):
        return
    _check_list(scatter_object_output_list, "scatter_object_output_list", 1)
    root, mine = _root(found, "src", src, group_src)
    outgoing = (scatter_object_input_list or []) if mine else [NOTHING] * found.size()
    if len(outgoing) != found.size():
        raise ValueError(
            f"scatter_object_input_list has {len(outgoing)} entries for {found.size()} ranks"
        )
    operation = f"scatter_object_list(src={found._global_ranks[root]})"
    scatter_object_output_list[0] = all_to_all(found, operation, outgoing)[root]


def send_object_list(
    object_list: list[Any],
    dst: int | None = None,
    group: Group = None,
    device: object = None,
    group_dst: int | None = None,
    use_batch: bool = False,
) -> None:
    """Send objects to a rank that calls `recv_object_list`."""
    if not (found := find_for("send_object_list", group)):
        return
    _check_list(object_list, "object_list", 0)
    peer = checks.group_rank(found._global_ranks, "dst", dst, group_dst)
    error = None
    try:
        stream, buffers = pack(list(object_list), found._job.same_program)
    except Exception as cause:
        me = found._global_ranks[found._rank]
        error = DistBackendError(
            f"send_object_list: rank {me} could not pickle its objects ({cause!r})"
        )
        stream, buffers = pack(error, same_program=False)
        error.__cause__ = cause
    # A tag of their own keeps these buffers apart from those that another thread is sending.
    own_tag = -2 - int.from_bytes(os.urandom(7), "little")
    manifest = memoryview(_MANIFEST.pack(own_tag, len(buffers)) + stream)
    for tag, part in [(_MANIFEST_TAG, manifest), *((own_tag, buffer) for buffer in buffers)]:
        found._engine.send_bytes(part, peer, tag)
    if error:
        raise error


def recv_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Group = None,
    device: object = None,
    group_src: int | None = None,
    use_batch: bool = False,
) -> int:
    """Replace the list's entries with those from `src`, or from anybody; return the sender."""
    if not (found := find_for("recv_object_list", group)):
        return -1
    _check_list(object_list, "object_list", 0)
    peer = None
    if src is not None or group_src is not None:
        peer = checks.group_rank(found._global_ranks, "src", src, group_src)
    peer, manifest = found._engine.recv_bytes(peer, _MANIFEST_TAG)
    tag, count = _MANIFEST.unpack_from(manifest.data)
    buffers = [found._engine.recv_bytes(peer, tag)[1] for _ in range(count)]
    received, sender = unpack(manifest[_MANIFEST.size :].data, buffers), found._global_ranks[peer]
    if isinstance(received, Exception):
        raise received
    if len(received) != len(object_list):
        raise MismatchError(
            f"recv_object_list: rank {sender} sent {len(received)} objects, "
            f"but the list has {len(object_list)} entries"
        )
    object_list[:] = received
    return sender


def _root(
    group: ProcessGroup, what: str, rank: int | None, group_rank: int | None
) -> tuple[int, bool]:
    """The root's group rank, and whether it is this rank."""
    ranks = group._global_ranks
    rank = 0 if rank is None and group_rank is None else rank
    if group_rank is None and type(rank) is int and rank in ranks:
        root = ranks.index(rank)
    else:
        root = checks.group_rank(ranks, what, rank, group_rank)
    return root, root == group._rank


def _check_list(value: object, what: str, least: int) -> None:
    if isinstance(value, list):
        if len(value) >= least:
            return
    elif value is not None:
        raise TypeError(f"{what} must be a list, not {type(value).__name__}")
    raise ValueError(f"{what} must be a list of at least {least} entries, not {value!r}")
