"""The thread that serves a table on a ROUTER socket, for as long as somebody needs it."""

from __future__ import annotations

import contextlib
import enum
import logging
import math
import os
import threading
from collections import deque
from typing import Any

import msgspec

from zmqdist.base import clock
from zmqdist.errors import DistError, DistStoreError
from zmqdist.host.descriptors import require_descriptors
from zmqdist.host.lifetime import Closer, Stage, ending_by_exception
from zmqdist.host.process import Process
from zmqdist.host.threads import Daemon
from zmqdist.store import protocol
from zmqdist.store.pending import PendingRequest, PendingRequests
from zmqdist.store.protocol import Request, StoreGoneError
from zmqdist.store.table import Blocked, Table
from zmqdist.wire.channels import Delivery, Message, Router

LINGER_SECONDS = 10.0
_LINGER_AFTER_EXCEPTION = 1.0  # enough for the others to read why a rendezvous failed
_TICK = 0.1
_SWEEP_SECONDS = 1.0
_SESSION_OPS = ("hello", "bye")
_BACKLOG = 16  # unread replies for each connection; more are dropped, to bound memory
_log = logging.getLogger(__name__)


class State(str, enum.Enum):
    SERVING = "serving"
    RETIRED = "retired"  # the master has dropped the store; the server stops with its last client
    EXITING = "exiting"  # the same, but the master's process is ending, so it waits only briefly


class ServerInfo(msgspec.Struct, array_like=True):
    process: Process
    state: State
    server: int


class Server(Daemon):
    def __init__(self, endpoint: str, expected_workers: int = 0) -> None:
        super().__init__("zmqdist-store")
        if (earlier := running_at(endpoint)) and earlier.state is not State.SERVING:
            earlier.retire(within=0)
            earlier.join()
        self._router = Router(
            endpoint,
            longest_frame=protocol.LONGEST_MESSAGE,
            receive_backlog=_BACKLOG,
            send_backlog=_BACKLOG,
        )
        self.endpoint: str = self._router.endpoint
        self.state: State = State.SERVING
        self.absent_workers = expected_workers
        self.workers_came = threading.Event()
        self._id = 1 + int.from_bytes(os.urandom(4), "little")
        self._stop_at = math.inf
        self._clients: dict[str, Process] = {}
        self._changed: deque[str] = deque()
        self._table = Table(self._changed.append)
        self._pending = PendingRequests()
        self._closer = Closer(self, Stage.SERVERS, self._linger)
        self.start()

    def retire(self, within: float = math.inf) -> None:
        """Stop once the clients have gone, or after `within` seconds."""
        self._stop_at = min(self._stop_at, clock.monotonic() + within)
        if self.state is State.SERVING:
            self.state = State.RETIRED

    def run(self) -> None:
        check_clients_at = sweep_at = 0.0
        try:
            while self.state is State.SERVING or self._is_needed():
                now = clock.monotonic()
                seconds = self._pending.next_deadline() - now
                if seconds <= 0:
                    for pending in self._pending.overdue(now):
                        self._resume(pending, overdue=True)
                message = self._router.receive(seconds if seconds < _TICK else _TICK)
                if message:
                    self._serve(message)
                if self.state is not State.SERVING and now >= check_clients_at:
                    self._forget_dead_clients()
                    check_clients_at = now + _TICK
                if now >= sweep_at:
                    self._drop_abandoned()
                    sweep_at = now + _SWEEP_SECONDS
                while self._changed:
                    for pending in self._pending.waiting_for(self._changed.popleft()):
                        self._resume(pending)
        finally:
            self._router.close()
            self._table, self._pending = Table(), PendingRequests()
            self._closer()  # nothing is left to do at exit

    def _linger(self) -> None:
        self.state = State.EXITING
        self.retire(_LINGER_AFTER_EXCEPTION if ending_by_exception() else LINGER_SECONDS)
        if self.is_alive() and self is not threading.current_thread():
            self.join()

    def _is_needed(self) -> bool:
        return bool(self._clients or self.absent_workers > 0) and clock.monotonic() < self._stop_at

    def _forget_dead_clients(self) -> None:
        ending = Process.current() if self.state is State.EXITING else None
        self._clients = {
            name: process
            for name, process in self._clients.items()
            if process != ending and not process.is_dead()
        }

    def _drop_abandoned(self) -> None:
        """A closed connection is the only sign that a caller on another host has died."""
        for request in self._pending.drop_abandoned():
            if request.op == "pass" and request.values:
                with contextlib.suppress(DistStoreError):  # the caller's name is malformed
                    self._table.apply(Request("leave", request.keys, request.values))

    def _forget_dead_callers(self, arrival: Request) -> None:
        barrier = self._table.barrier(arrival.keys[0])
        if barrier.named and barrier.depends_on_callers(arrival):
            for departure in barrier.departures_before(arrival):
                self._table.apply(departure)
            self._drop_abandoned()

    def _serve(self, message: Message) -> None:
        try:
            if len(message.body) != 1:
                raise DistStoreError(f"a request is one frame, not {len(message.body)}")
            request = protocol.decode_request(message.body[0])
            if request.server not in (0, self._id):
                raise StoreGoneError("another store has taken its address")
            if request.op == "arrive" and request.keys:
                self._forget_dead_callers(request)
            result = (
                self._track_client(request)
                if request.op in _SESSION_OPS
                else self._table.apply(request)
            )
            if isinstance(result, Blocked):
                seconds = request.timeout if request.timeout > 0 else math.inf
                pending = PendingRequest(
                    Message(message.envelope, []),
                    message.origin(),
                    request,
                    clock.monotonic() + seconds,
                )
                self._pending.add(pending)
                self._pending.wait_for(pending, result.key)
            else:
                self._answer(message, request, result)
        except DistError as error:
            self._refuse(message, error)

    def _resume(self, pending: PendingRequest, overdue: bool = False) -> None:
        try:
            result = self._table.apply(pending.request)
            if not isinstance(result, Blocked):
                self._answer(pending.message, pending.request, result)
            elif overdue:
                raise result.timed_out(pending.request.timeout)
            else:
                self._pending.wait_for(pending, result.key)
                return
        except DistStoreError as error:
            self._refuse(pending.message, error)
        self._pending.remove(pending)

    def _answer(self, message: Message, request: Request, result: Any) -> None:
        delivery = self._router.send(message.envelope, [protocol.encode_result(result)])
        if delivery is not Delivery.SENT:
            _log.debug("nobody reads the reply to %r: %s", request.op, delivery.name)
            if request.op == "queue_pop":
                self._table.put_back(request.keys[0], result)

    def _refuse(self, message: Message, error: DistError) -> None:
        self._router.send(message.envelope, [protocol.encode_error(error)])

    def _track_client(self, request: Request) -> ServerInfo | None:
        """Clients say hello and bye, so that the server knows when it may stop."""
        try:
            (name,) = request.keys
            if request.op == "bye":
                self._clients.pop(name, None)
                return None
            (identity,) = request.values
            process = msgspec.msgpack.decode(identity, type=Process)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise DistStoreError(f"malformed {request.op}: {error}") from None
        require_descriptors(f"the host of the store at {self.endpoint}")
        if name not in self._clients and request.number:
            self.absent_workers -= 1
            if self.absent_workers <= 0:
                self.workers_came.set()
        self._clients[name] = process
        return ServerInfo(Process.current(), self.state, self._id)


def running_at(endpoint: str) -> Server | None:
    """The server that this process runs at that endpoint, if there is one."""
    servers = (thread for thread in threading.enumerate() if isinstance(thread, Server))
    return next((server for server in servers if server.endpoint == endpoint), None)
