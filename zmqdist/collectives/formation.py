"""Forming a group: meet on the store, agree on settings, and share one segment."""

from __future__ import annotations

import contextlib
import importlib.util
import logging
import os
import warnings
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.msgpack import decode, encode

import shm
from zmqdist import __version__
from zmqdist.collectives.link import Link
from zmqdist.collectives.options import Options
from zmqdist.collectives.watch import Watch
from zmqdist.errors import DistBackendError, DistNetworkError, PeerFailedError, name_ranks
from zmqdist.host import folder
from zmqdist.host.machine import host_id, usable_cores
from zmqdist.host.process import Process
from zmqdist.host.program import program_id
from zmqdist.host.variables import misspellings
from zmqdist.store.base import Store
from zmqdist.store.meeting import Card, Meeting
from zmqdist.store.prefix import PrefixStore
from zmqdist.store.rendezvous import Place, spans_hosts
from zmqdist.transports import memory, table
from zmqdist.transports.courier import Courier
from zmqdist.units import format_bytes, variable
from zmqdist.wire import endpoint as endpoints

if TYPE_CHECKING:
    from zmqdist.collectives.spanning.link import SpanningLink

_log = logging.getLogger(__name__)


@dataclass
class Family:
    """What a group and the subgroups made from it have in common."""

    store: Store
    token: str = ""
    processes: dict[int, Process] = field(default_factory=dict)
    crowded: bool = False
    same_program: bool = True
    warned: bool = False
    packers: list[Any] = field(default_factory=list)
    """Idle ones, for the object collectives."""
    watches: weakref.WeakSet[Watch] = field(default_factory=weakref.WeakSet)


class _Facts(msgspec.Struct):
    host: str
    cores: list[int]
    program: str
    folder: str


def form(
    place: Place, names: tuple[int, ...], name: str, topic: str, options: Options, family: Family
) -> Link | SpanningLink:
    """`names` are the members' global ranks. Returns once all of them have attached."""
    if place.size > shm.MAX_RANKS and not (spans_hosts() or variable("ZMQDIST_HOST_ID")):
        raise ValueError(f"a group has at most {shm.MAX_RANKS} ranks on a host, not {place.size}")
    for sentence in () if family.token else misspellings():
        warnings.warn(sentence, stacklevel=5)
    expected = [family.processes[member] for member in names if member in family.processes]
    settings = {"zmqdist's version": __version__, "shm_threshold": f"{options.threshold} B"}
    facts = _Facts(host_id(), usable_cores(), program_id(), folder.path())

    with (
        _first_cause(family, names),
        Meeting(place, topic, options.seconds, names, expected) as meeting,
    ):
        cards = meeting.join(settings, encode(facts))
        everyone = [decode(card.payload, type=_Facts) for card in cards]
        if not family.token:
            _found(family, names, cards, everyone)
        hosts: dict[str, list[int]] = {}
        for rank, other in enumerate(everyone):
            hosts.setdefault(other.host, []).append(rank)
        if len(hosts) == 1:
            return _attach(meeting, place, names, name, cards, options, family)
        _require_torch(meeting, names)

    from zmqdist.collectives.spanning.link import SpanningLink

    here, token = hosts[facts.host], cards[0].nonce.hex()
    if len(here) > shm.MAX_RANKS:
        raise ValueError(f"a group has at most {shm.MAX_RANKS} ranks on a host, not {len(here)}")
    at_home = place._replace(rank=here.index(place.rank), size=len(here), hosted_by_rank_0=False)
    neighbours = tuple(names[rank] for rank in here)
    local = form(at_home, neighbours, name, f"{topic}/{token}/{here[0]}", options, family)
    assert isinstance(local, Link)
    try:
        store = PrefixStore(f"zmqdist/gloo/{token}", place.store)
        return SpanningLink(local, list(hosts.values()), place.rank, names, store)
    except BaseException:
        local.close()
        raise


def _attach(
    meeting: Meeting,
    place: Place,
    names: tuple[int, ...],
    name: str,
    cards: list[Card],
    options: Options,
    family: Family,
) -> Link:
    with contextlib.ExitStack() as on_failure:
        segment, offer = _share_segment(meeting, place, options, family)
        try:
            mapped = memory.Memory(segment, offer.sizes, place.rank, names, family.crowded)
            on_failure.callback(mapped.close)
            processes = [card.process for card in cards]
            watch = Watch(
                f"group {name!r}", place.rank, names, processes, options.seconds, family.watches
            )
            courier = _courier(place.rank, cards) if offer.sizes.zmq_below else None
            parts = mapped, watch, courier, options._first_round
            link = _traced(*parts) if variable("ZMQDIST_TRACE") else Link(*parts)
            on_failure.callback(link.close)
            meeting.all_gather(b"attached")
        finally:
            segment.unlink()
            folder.remove_if_empty()
        if offer.shortage:
            _warn_once(family, offer.shortage)
        on_failure.pop_all()
    _log.debug("rank %d of %d joined group %r with %r", place.rank, place.size, name, offer.sizes)
    return link


def _traced(*parts: Any) -> Link:
    from zmqdist import trace
    from zmqdist.collectives.tracing import TracedLink

    opened = trace.current()
    assert opened
    return TracedLink(opened, *parts)


def _require_torch(meeting: Meeting, names: tuple[int, ...]) -> None:
    answers = meeting.all_gather(b"yes" if importlib.util.find_spec("torch") else b"")
    if without := [name for name, answer in zip(names, answers, strict=True) if not answer]:
        raise DistBackendError(
            "the ranks are on different hosts, or do not share /dev/shm and process ids. Such a "
            f"group needs torch, whose gloo joins the hosts; "
            f"{name_ranks(without)} cannot import it"
        )


@contextlib.contextmanager
def _first_cause(family: Family, names: tuple[int, ...]) -> Iterator[None]:
    """A meeting sees who is gone, or only that its store is. The older groups' notes say why."""
    try:
        yield
    except (PeerFailedError, DistNetworkError) as error:
        named = error.ranks if isinstance(error, PeerFailedError) else []
        watches = list(family.watches)
        widest = max(watches, key=lambda watch: len(watch.names), default=None)
        causes = (widest and widest.first_causes(named or names)) or set(named)
        if not causes:
            raise
        failure = PeerFailedError(f"forming a group: {name_ranks(causes)} died or left", causes)
        for watch in watches:
            watch.excuse(failure)
        if failure.ranks == named:
            raise
        raise failure from error


def _found(family: Family, names: tuple[int, ...], cards: list[Card], facts: list[_Facts]) -> None:
    family.token = cards[0].nonce.hex()
    family.processes = {name: card.process for name, card in zip(names, cards, strict=True)}
    here = [rank for rank in facts if rank.host == host_id()]
    family.crowded = len(here) > len({core for rank in here for core in rank.cores})
    family.same_program = len({rank.program for rank in facts}) == 1


def _share_segment(
    meeting: Meeting, place: Place, options: Options, family: Family
) -> tuple[shm.Segment, memory.Offer]:
    if place.rank != 0:
        offer = decode(meeting.broadcast(b""), type=memory.Offer)
        try:
            return shm.Segment.attach(offer.name), offer
        except FileNotFoundError:
            meeting.await_failure()  # somebody has given up and removed it
    budget = table.budget_for(len(family.watches), shm.free_bytes())
    sizes = table.sizes_for(place.size, options.threshold, budget)
    segment, offer = memory.create(place.size, msgspec.structs.replace(sizes, **options._sizes))
    try:
        meeting.broadcast(encode(offer))
    except BaseException:
        segment.unlink()
        raise
    return segment, offer


def _courier(rank: int, cards: list[Card]) -> Courier:
    paths = [os.path.join(decode(c.payload, type=_Facts).folder, c.nonce.hex()) for c in cards]
    return Courier(rank, [endpoints.parse(f"ipc://{path}") for path in paths])


def _warn_once(family: Family, shortage: str) -> None:
    if not family.warned:
        family.warned = True
        warnings.warn(
            f"no shared memory could be had ({shortage}; {format_bytes(shm.free_bytes())} free in "
            "/dev/shm), so zmqdist sends everything through ZeroMQ, which is slower. "
            "In Docker, raise --shm-size.",
            RuntimeWarning,
            stacklevel=7,
        )
