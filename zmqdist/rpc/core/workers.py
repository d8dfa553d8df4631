"""The workers of a job: how they are named, how they meet, and what each knows of the others."""

from __future__ import annotations

import operator
import os
import re
from dataclasses import dataclass

import msgspec

from shm.pool import Borrower, Lender
from zmqdist import __version__
from zmqdist.base import clock
from zmqdist.base.error_classes import also_as
from zmqdist.errors import DistBackendError, DistNetworkError, PeerFailedError, name_ranks
from zmqdist.host.descriptors import has_room_for, make_room_for
from zmqdist.host.machine import host_id
from zmqdist.host.process import Process
from zmqdist.host.program import program_id
from zmqdist.rendezvous.init_method import RendezvousParams
from zmqdist.rendezvous.protocol import Rendezvous
from zmqdist.serialization.definitions import Receiver, main_names
from zmqdist.transports.tuning import STREAM_ALWAYS_FROM
from zmqdist.wire.endpoint import check_not_removed, ipc_path
from zmqdist.wire.reactor import Reactor
from zmqdist.wire.req_client import ReqClient

_NAME = "[A-Za-z0-9_:-]{1,127}"
_DESCRIPTORS_PER_PEER = 3  # a dealer, its connection, and the connection from the peer's dealer
_DESCRIPTORS_PER_REQ = 4


@dataclass(frozen=True)
class WorkerInfo:
    """Identifies a worker. Pass it wherever a worker's name would do.

    Attributes:
        name: The name that the worker gave to `init_rpc`.
        id: Its rank.

    Raises:
        RuntimeError: No worker could have that name.
    """

    name: str
    id: int

    def __post_init__(self) -> None:
        check_name(self.name)


def check_name(name: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"a worker's name must be a str, not {type(name).__name__}")
    if not re.fullmatch(_NAME, name):
        rule = f"Worker name must match {_NAME}"
        if not name:
            raise RuntimeError(f"{rule}: it must be non-empty")
        if len(name) > 127:
            raise RuntimeError(f"{rule}: it must be shorter than 128 characters, not {len(name)}")
        raise RuntimeError(f"{rule}, and {name!r} does not")


class _WorkerAddress(msgspec.Struct):
    name: str
    endpoint: bytes
    host: str
    program: str
    main_names: list[str]


class Peer:
    """A worker as seen from this one, which may be itself."""

    def __init__(
        self, rank: int, process: Process, address: _WorkerAddress, same_program: bool
    ) -> None:
        self.info = WorkerInfo(address.name, rank)
        self.rank, self.endpoint = rank, os.fsdecode(address.endpoint)
        self.receiver = Receiver(same_program, frozenset(address.main_names))
        self.req_client = ReqClient(self.endpoint)
        self.lender, self.borrower = Lender(STREAM_ALWAYS_FROM), Borrower()
        self.gone = False
        """It has ended, and its last replies have been read."""
        self._process = process

    def __str__(self) -> str:
        return f"worker {self.info.name!r} (rank {self.rank})"

    def has_ended(self) -> bool:
        return self._process.is_dead() or not os.path.exists(ipc_path(self.endpoint) or "")

    def failure(self, what: str) -> PeerFailedError:
        try:
            check_not_removed(self.endpoint)
        except DistNetworkError as error:
            return PeerFailedError(f"{what} failed: {self} cannot be reached: {error}", [self.rank])
        fate = "died" if self._process.is_dead() else "shut down"
        return PeerFailedError(f"{what} failed: {self} has {fate}", [self.rank])

    def close(self) -> None:
        self.gone = True
        self.req_client.close()
        self.lender.close()
        self.borrower.close()


class Workers:
    """All the workers of the job: `peers` in rank order, and `me` among them."""

    def __init__(
        self, params: RendezvousParams, name: str, endpoint: str, reactor: Reactor, seconds: float
    ) -> None:
        """Wait up to `seconds` for the other workers to announce themselves, and to connect."""
        make_room_for(_DESCRIPTORS_PER_PEER * params.size, f"{params.size} RPC workers")
        deadline = clock.monotonic() + seconds
        own = _WorkerAddress(name, os.fsencode(endpoint), host_id(), program_id(), main_names())
        with Rendezvous(params, "init_rpc", seconds) as rendezvous:
            joined = rendezvous.join(
                {"zmqdist's version": __version__}, msgspec.msgpack.encode(own)
            )
            addresses = [
                msgspec.msgpack.decode(each.payload, type=_WorkerAddress) for each in joined
            ]
            self.peers = peers = [
                Peer(each.rank, each.process, address, address.program == own.program)
                for each, address in zip(joined, addresses, strict=True)
            ]
            if all(address.host == own.host for address in addresses):
                reactor.connect(  # if it gives up, the next step says who is to blame
                    [peer.endpoint for peer in peers],
                    lambda: clock.monotonic() > deadline or any(map(Peer.has_ended, peers)),
                )
            # Afterwards calls may be sent, and whoever hosts the store may go.
            rendezvous.all_gather(b"")
        _check_together(addresses)
        self.me = self.peers[params.rank]
        self._by_name = {peer.info.name: peer for peer in self.peers}

    def can_connect_again(self, to: Peer) -> bool:
        """Whether both ends have descriptors for a REQ socket, if every worker opens one now."""
        ends = (self.me, _DESCRIPTORS_PER_REQ), (to, len(self.peers))
        return all(has_room_for(count, end._process.pid) for end, count in ends)

    def find(self, worker: str | int | WorkerInfo) -> Peer:
        name = worker.name if isinstance(worker, WorkerInfo) else worker
        if isinstance(name, str):
            if peer := self._by_name.get(name) or self._by_name.get(name.strip()):
                return peer
        elif not hasattr(name, "__index__"):
            problem = f"a worker is given by name, id or WorkerInfo, not {worker!r}"
            raise also_as(ValueError, TypeError(problem))
        elif 0 <= operator.index(name) < len(self.peers):
            return self.peers[name]
        problem = f"there is no worker {worker!r}; the workers are {list(self._by_name)}"
        raise also_as(RuntimeError, ValueError(problem))


def _check_together(addresses: list[_WorkerAddress]) -> None:
    ranks_by_name: dict[str, list[int]] = {}
    for rank, address in enumerate(addresses):
        ranks_by_name.setdefault(address.name, []).append(rank)
    for name, ranks in ranks_by_name.items():
        if len(ranks) > 1:
            raise RuntimeError(f"Worker name {name!r} is not unique: {name_ranks(ranks)} have it")
    if len({address.host for address in addresses}) > 1:
        raise DistBackendError(
            "RPC works on one machine only, but the workers are on several hosts"
        )
