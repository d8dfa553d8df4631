"""Moves objects between the ranks of a group, whatever their sizes.

In one round each rank tells the others what it has: small objects themselves, the sizes of larger
ones, or that it has failed. Only if some are large do further rounds move each rank's manifest, and
then its arrays one by one. The engine makes that first round by itself for plain values.
"""

from __future__ import annotations

import functools
import marshal
import struct
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from zmqdist.base.arrays import Array
from zmqdist.errors import DistBackendError
from zmqdist.process_group import checks
from zmqdist.process_group.member import Member
from zmqdist.serialization.frame import manifest_of, read_manifest
from zmqdist.serialization.pickling import Packed, pack, unpack

# In the first round each rank sends a head. That is empty if the rank sends nothing. Otherwise it
# is a plain value in marshal's format, or starts with one of these bytes, as no such value does.
_STREAM = b"\x80"  # it is a whole pickle stream
_FAILED = b"\1"  # pickling failed, and the error follows
_SIZES = b"\2"  # the sizes of a large object follow, or of the largest if each rank gets its own
_STREAMS = b"\3"  # a stream for each rank follows
_SIZE = struct.Struct("<QI")  # the manifest's bytes, and the number of buffers
_EMPTY = np.empty(0, np.uint8)
_MOST_ROUTES = 256

_Received = bytes | Packed
"""A head that holds a whole object or none, or a pickle stream with its buffers."""


class Route(NamedTuple):
    """Who sends and who receives in one kind of call, as one rank sees it. The ranks are group
    ranks, or None for all. csrc/python/collectives.c reads the first five fields."""

    operation: str
    """The ranks' calls fit together if this is equal."""
    sender: int | None
    receives: bool
    is_divided: bool
    """A sender has a list, with an entry for each rank."""
    rest: Callable[[list[bytes]], Any] | None
    """Makes the further rounds on a rank that has nothing more to send."""
    receiver: int | None


def route_to_all(member: Member, operation: str, is_divided: bool = False) -> Route:
    """Every rank sends, and every rank receives."""
    route: Route | None = member.routes.get(operation)
    return route or _keep(member, operation, Route(operation, None, True, is_divided, None, None))


def route_from(
    member: Member,
    call: tuple[str, int | None, int | None],
    is_divided: bool = False,
    to_itself: bool = True,
) -> Route:
    """One rank sends. `call` is the operation, with a `{}` for that rank, `src` and `group_src`."""
    if not (route := member.routes.get(call)):
        operation, root = _with_root(member, "src", *call)
        receives = to_itself or root != member.rank
        route = _keep(member, call, Route(operation, root, receives, is_divided, None, None))
    return route


def route_to(member: Member, call: tuple[str, int | None, int | None]) -> Route:
    """One rank receives. `call` is as for `route_from`."""
    if not (route := member.routes.get(call)):
        operation, root = _with_root(member, "dst", *call)
        route = _keep(member, call, Route(operation, None, root == member.rank, False, None, root))
    return route


def exchange(member: Member, route: Route, value: Any) -> Sequence[Any]:
    """What this rank gets from each sender, in rank order. A non-sender's value is ignored."""
    received = member.communicator.exchange_plain(route, value)
    if type(received) is tuple:
        return received
    if received is None:
        received = _exchange_pickled(member, route, value)
    if not route.receives:
        return ()
    senders = received if route.sender is None else [received[route.sender]]
    return [_unpack(each, member.rank if route.is_divided else None) for each in senders]


def all_gather(member: Member, operation: str, value: Any) -> Sequence[Any]:
    return exchange(member, route_to_all(member, operation), value)


def _with_root(
    member: Member, what: str, operation: str, rank: int | None, group_rank: int | None
) -> tuple[str, int]:
    rank = 0 if rank is None and group_rank is None else rank
    root = checks.group_rank(member.global_ranks, what, rank, group_rank)
    return operation.format(member.global_ranks[root]), root


def _keep(member: Member, key: object, route: Route) -> Route:
    """The route must not keep its member alive, whose group closes when that is collected."""
    if len(member.routes) >= _MOST_ROUTES:
        member.routes.clear()
    rest = functools.partial(_rest, weakref.proxy(member), route, [], None)
    member.routes[key] = route = route._replace(rest=rest)
    return route


def _exchange_pickled(member: Member, route: Route, value: Any) -> list[_Received]:
    head, error = b"", None
    parts: list[list[Array]] = []
    if route.sender in (None, member.rank):
        try:
            head, parts = _head_and_parts(member, route, value)
        except Exception as raised:
            text = f"{type(raised).__name__}: {raised}".encode(errors="replace")
            head, error = (_FAILED + text)[: member.communicator.sizes.mailbox], raised
    rest, has_more = functools.partial(_rest, member, route, parts, error), bool(parts or error)
    received: list[_Received] = member.communicator.all_gather_bytes(
        route.operation, head, has_more, rest
    )
    return received


def _head_and_parts(member: Member, route: Route, value: Any) -> tuple[bytes, list[list[Array]]]:
    """Each large object's parts are its manifest and then its buffers, as arrays of bytes."""
    pickles = [pack(each, member.job.receiver) for each in (value if route.is_divided else [value])]
    limit = member.communicator.first_round_limit
    if all(len(stream) <= limit and not buffers for stream, buffers in pickles):
        streams = [stream for stream, _ in pickles]
        head = _STREAMS + marshal.dumps(streams) if route.is_divided else streams[0]
        if len(head) <= limit:
            return head, []
    pieces: list[list[Any]] = [[manifest_of(packed), *packed[1]] for packed in pickles]
    parts = [[np.frombuffer(piece, np.uint8) for piece in each] for each in pieces]
    most = max(parts, key=len)
    return _SIZES + _SIZE.pack(len(most[0]), len(most) - 1), parts


def _unpack(received: _Received, index: int | None) -> Any:
    """`index` is this rank's, if the sender has an object for each rank."""
    if isinstance(received, tuple):
        return unpack(*received)
    if received[:1] == _STREAM:
        return unpack(received)
    if received[:1] == _STREAMS:
        return unpack(marshal.loads(received[1:])[index])
    value = marshal.loads(received)
    return value if index is None else value[index]


# The further rounds


def _rest(
    member: Member,
    route: Route,
    parts: list[list[Array]],
    error: Exception | None,
    heads: list[bytes],
) -> list[_Received] | Exception:
    if failure := _failures(member, route.operation, heads, error):
        return failure
    lengths, counts = zip(
        *(_SIZE.unpack(head[1:]) if head[:1] == _SIZES else (0, 0) for head in heads), strict=True
    )
    is_one_to_one = route.is_divided or route.receiver is not None
    prepare = _each_to_its_own if is_one_to_one else _each_to_all
    moved = _move(*prepare(member, route, parts, lengths), max(counts))
    return [packed or head for head, packed in zip(heads, moved, strict=True)]


_Mover = Callable[[int, list[Array]], None]
"""Makes one collective, which moves every sender's part of that number into the outputs."""


def _each_to_all(
    member: Member, route: Route, parts: list[list[Array]], lengths: Sequence[int]
) -> tuple[_Mover, Sequence[int]]:
    """Returns the mover, and the length of the manifest that comes from each rank."""
    senders, own = (
        [rank for rank, length in enumerate(lengths) if length],
        parts[0] if parts else [],
    )

    def move(step: int, outputs: list[Array]) -> None:
        part = own[step] if step < len(own) else _EMPTY
        if len(senders) > 1:
            member.engine.all_gather(outputs, part, False)
            return
        member.engine.broadcast(part if own else outputs[senders[0]], None, senders[0], False)
        if own and route.receives:
            outputs[member.rank][:] = part

    return move, lengths if route.receives else [0] * member.size


def _each_to_its_own(
    member: Member, route: Route, parts: list[list[Array]], lengths: Sequence[int]
) -> tuple[_Mover, Sequence[int]]:
    if route.is_divided:  # the heads had no room for a length for each rank
        outgoing = parts or [[]] * member.size
        sent = np.array([len(each[0]) if each else 0 for each in outgoing])
        member.engine.all_to_all_single(incoming := np.empty_like(sent), sent, None, None, False)
        lengths = incoming.tolist()
    else:
        outgoing = [parts[0] if parts and r == route.receiver else [] for r in range(member.size)]

    def move(step: int, outputs: list[Array]) -> None:
        inputs = [each[step] if step < len(each) else _EMPTY for each in outgoing]
        member.engine.all_to_all(outputs, inputs, False)

    return move, lengths if route.receives else [0] * member.size


def _move(move: _Mover, manifest_lengths: Sequence[int], most_buffers: int) -> list[Packed | None]:
    """Move the manifests, and then every rank's first buffer, its second, and so on."""
    manifests: list[Array] = [np.empty(size, np.uint8) for size in manifest_lengths]
    move(0, manifests)
    received: list[Packed | None] = []
    for manifest in manifests:
        if len(manifest):
            stream, lengths = read_manifest(manifest)
            buffers: list[Any] = [np.empty(length, np.uint8) for length in lengths]
            received.append((bytes(stream), buffers))
        else:
            received.append(None)
    outputs: list[list[Any]] = [packed[1] if packed else [] for packed in received]
    for index in range(most_buffers):
        move(1 + index, [own[index] if index < len(own) else _EMPTY for own in outputs])
    return received


def _failures(
    member: Member, operation: str, heads: list[bytes], own: Exception | None
) -> Exception | None:
    failures = [
        f"rank {rank} could not pickle its object ({head[1:].decode(errors='replace')})"
        for rank, head in zip(member.global_ranks, heads, strict=True)
        if head[:1] == _FAILED
    ]
    if not failures:
        return None
    error = DistBackendError(f"{operation}: {'; '.join(failures)}")
    error.__cause__ = own
    return error
