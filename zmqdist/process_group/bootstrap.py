"""Forms a group: the ranks find each other on a store, compare settings, and map one segment."""

from __future__ import annotations

import contextlib
import importlib.util
import logging
import os
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import msgspec
from msgspec.msgpack import decode, encode

import shm
from shm import cgroup
from zmqdist import __version__
from zmqdist.base.units import format_bytes, variable
from zmqdist.diagnostics.stalls import StallWatch
from zmqdist.errors import DistBackendError, DistNetworkError, PeerFailedError, name_ranks
from zmqdist.host import folder, topology
from zmqdist.host.machine import host_id, usable_cores
from zmqdist.host.process import Process
from zmqdist.host.program import program_id
from zmqdist.host.variables import misspellings, trace_variable
from zmqdist.process_group.communicator import Communicator
from zmqdist.process_group.failure_detector import FailureDetector
from zmqdist.process_group.options import Options
from zmqdist.process_group.segments import Plan, share_segment
from zmqdist.process_group.single_host import SingleHostCommunicator
from zmqdist.rendezvous.init_method import RendezvousParams, spans_hosts
from zmqdist.rendezvous.protocol import PeerInfo, Rendezvous
from zmqdist.serialization.definitions import PEER, STRANGER, Receiver
from zmqdist.store.base import Store
from zmqdist.store.prefix import PrefixStore
from zmqdist.transports import shm as shm_transport
from zmqdist.transports.zmq import ZmqTransport
from zmqdist.wire import endpoint as endpoints

if TYPE_CHECKING:
    from zmqdist.diagnostics.trace import Trace

_log = logging.getLogger(__name__)


class JobContext(msgspec.Struct):
    """What a group and the subgroups made from it have in common."""

    store: Store
    token: str = ""
    """Unique to the job. It is empty until the first group has formed."""
    processes: dict[int, Process] = {}
    oversubscribed: bool = False
    receiver: Receiver = PEER
    """What the ranks know about each other's functions and classes."""
    warned: bool = False
    stalls: StallWatch | None = None
    """It uses the first group's segment. A job on several hosts has none."""
    slots: Callable[[], shm_transport.JobSlots | None] = lambda: None
    """They are in the first group's segment too."""
    detectors: weakref.WeakSet[FailureDetector] = msgspec.field(default_factory=weakref.WeakSet)


class _HostInfo(msgspec.Struct):
    host: str
    cores: list[int]
    program: str
    folder: bytes
    node: int | None


def bootstrap(
    params: RendezvousParams,
    global_ranks: tuple[int, ...],
    name: str,
    topic: str,
    options: Options,
    job: JobContext,
) -> Communicator:
    """Returns once every member has mapped the group's segment."""
    if params.size > shm.MAX_RANKS and not (spans_hosts() or variable("ZMQDIST_HOST_ID")):
        raise ValueError(f"a group has at most {shm.MAX_RANKS} ranks on a host, not {params.size}")
    for sentence in () if job.token else misspellings():
        warnings.warn(sentence, stacklevel=5)
    expected = [job.processes[member] for member in global_ranks if member in job.processes]
    settings = {"zmqdist's version": __version__, "shm_threshold": f"{options.threshold} B"}
    cores, sockets = usable_cores(), os.fsencode(folder.path())
    host_info = _HostInfo(host_id(), cores, program_id(), sockets, topology.node_of(cores))

    with (
        contextlib.ExitStack() as on_failure,  # it leaves the group after the cause is recorded
        _first_cause(job, global_ranks),
        Rendezvous(params, topic, options.seconds, global_ranks, expected) as rendezvous,
    ):
        peers = rendezvous.join(settings, encode(host_info))
        everyone = [decode(peer.payload, type=_HostInfo) for peer in peers]
        if not job.token:
            _describe_job(job, global_ranks, peers, everyone)
        hosts: dict[str, list[int]] = {}
        for rank, other in enumerate(everyone):
            hosts.setdefault(other.host, []).append(rank)
        if len(hosts) == 1:
            title, processes = f"group {name!r}", [peer.process for peer in peers]
            detector = FailureDetector(
                title, params.rank, global_ranks, processes, options.seconds, job.detectors
            )
            communicator = _attach(rendezvous, peers, detector, options, job, on_failure)
            on_failure.pop_all()
            return communicator
        _require_torch(rendezvous, global_ranks)

    from zmqdist.process_group.hierarchical import HierarchicalCommunicator

    here, token = hosts[host_info.host], peers[0].nonce.hex()
    if len(here) > shm.MAX_RANKS:
        raise ValueError(f"a group has at most {shm.MAX_RANKS} ranks on a host, not {len(here)}")
    on_this_host = params._replace(
        rank=here.index(params.rank), size=len(here), hosted_by_rank_0=False
    )
    neighbours = tuple(global_ranks[rank] for rank in here)
    local = bootstrap(on_this_host, neighbours, name, f"{topic}/{token}/{here[0]}", options, job)
    assert isinstance(local, SingleHostCommunicator)
    try:
        store = PrefixStore(f"zmqdist/gloo/{token}", params.store)
        return HierarchicalCommunicator(
            local, list(hosts.values()), params.rank, global_ranks, store
        )
    except BaseException:
        local.close()
        raise


def _attach(
    rendezvous: Rendezvous,
    peers: list[PeerInfo],
    detector: FailureDetector,
    options: Options,
    job: JobContext,
    on_failure: contextlib.ExitStack,
) -> SingleHostCommunicator:
    rank, trace = detector.rank, _trace()
    is_first = job.token == peers[0].nonce.hex()
    nodes = [decode(peer.payload, type=_HostInfo).node for peer in peers]
    slots = job.slots()
    widest = None if is_first else slots.slot if slots else 0
    segment, offer = share_segment(
        rendezvous, rank, Plan(nodes, options, len(job.detectors), job.token, widest)
    )
    try:
        if is_first and offer.sizes.wide_slot:
            slots = shm_transport.JobSlots(segment, offer.sizes, detector.global_ranks)
            job.slots = weakref.ref(slots)
        settings = shm_transport.settings_for(rank, detector.global_ranks, offer.sizes)._replace(
            first_round=options._first_round,
            is_oversubscribed=job.oversubscribed,
            is_traced=trace is not None,
        )
        mapped = shm_transport.GroupMemory(
            segment, offer.sizes, settings, slots if offer.job == job.token else None
        )
        on_failure.callback(mapped.close)
        if is_first:
            job.stalls = StallWatch(mapped.map_wait_records(), rank)
        detector.stalls = job.stalls
        zmq = _zmq_transport(rank, peers) if offer.sizes.zmq_below else None
        communicator = SingleHostCommunicator(mapped, detector, zmq, trace)
        on_failure.callback(communicator.close)
        rendezvous.all_gather(b"attached")
        communicator.engine.try_kernel()
    finally:
        segment.unlink()
        folder.remove_if_empty()
    if offer.shortage:
        _warn_once(job, offer.shortage)
    _log.debug("rank %d of %d joined %s with %r", rank, len(peers), detector.title, offer.sizes)
    return communicator


def _trace() -> Trace | None:
    """Only a traced job pays for importing the module."""
    if not trace_variable():
        return None
    from zmqdist.diagnostics import trace

    return trace.current()


def _require_torch(rendezvous: Rendezvous, global_ranks: tuple[int, ...]) -> None:
    answers = rendezvous.all_gather(b"yes" if importlib.util.find_spec("torch") else b"")
    if without := [name for name, answer in zip(global_ranks, answers, strict=True) if not answer]:
        raise DistBackendError(
            "the ranks are on different hosts, or do not share /dev/shm and process ids. Such a "
            f"group needs torch, whose gloo joins the hosts; "
            f"{name_ranks(without)} cannot import it"
        )


@contextlib.contextmanager
def _first_cause(job: JobContext, global_ranks: tuple[int, ...]) -> Iterator[None]:
    """If forming a group fails because a rank is gone, name the rank that failed first.

    The rendezvous sees only that a rank, or the store's host, has gone. That rank may have left
    because of another, which the failure records of this process's earlier groups can tell.
    """
    widest = max(job.detectors, key=lambda detector: len(detector.global_ranks), default=None)
    try:
        yield
    except (PeerFailedError, DistNetworkError) as error:
        named = error.ranks if isinstance(error, PeerFailedError) else []
        causes = (widest and widest.first_causes(named or global_ranks)) or set(named)
        if not causes:
            raise
        failure = PeerFailedError(f"forming a group: {name_ranks(causes)} died or left", causes)
        for detector in list(job.detectors):  # other ranks may be in the new group already
            detector.note_failure(failure)
        if failure.ranks == named:
            raise
        raise failure from error


def _describe_job(
    job: JobContext,
    global_ranks: tuple[int, ...],
    peers: list[PeerInfo],
    host_info: list[_HostInfo],
) -> None:
    job.token = peers[0].nonce.hex()
    job.processes = {name: peer.process for name, peer in zip(global_ranks, peers, strict=True)}
    here = [rank for rank in host_info if rank.host == host_id()]
    cores = {core for rank in here for core in rank.cores}
    job.oversubscribed = len(here) > min(len(cores), cgroup.cpu_quota())
    job.receiver = PEER if len({rank.program for rank in host_info}) == 1 else STRANGER


def _zmq_transport(rank: int, peers: list[PeerInfo]) -> ZmqTransport:
    folders = [os.fsdecode(decode(peer.payload, type=_HostInfo).folder) for peer in peers]
    paths = map(os.path.join, folders, [peer.nonce.hex() for peer in peers])
    return ZmqTransport(rank, [endpoints.parse(f"ipc://{path}") for path in paths])


def _warn_once(job: JobContext, shortage: str) -> None:
    if not job.warned:
        job.warned = True
        warnings.warn(
            f"no shared memory could be had ({shortage}; {format_bytes(shm.free_bytes())} free in "
            "/dev/shm), so zmqdist sends everything through ZeroMQ, which is slower. "
            "In Docker, raise --shm-size.",
            RuntimeWarning,
            stacklevel=7,
        )
