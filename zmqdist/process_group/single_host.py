"""The communicator for ranks that share memory. Below the threshold, ZeroMQ carries payloads."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING

from shm.core import Engine, Request, pieces
from shm.requests import Collective, Message, collective, message
from zmqdist.base import clock
from zmqdist.errors import MismatchError, RanksError, name_ranks
from zmqdist.process_group import checks, overlap
from zmqdist.process_group.communicator import Communicator
from zmqdist.process_group.failure_detector import FailureDetector
from zmqdist.process_group.mismatch import collective_mismatch, describe_call
from zmqdist.process_group.work import Work
from zmqdist.transports.reduce_op import reducer_of
from zmqdist.transports.shm import GroupMemory
from zmqdist.transports.zmq import ZmqTransport

if TYPE_CHECKING:
    from zmqdist.diagnostics.trace import Trace

_IN_FLIGHT_SECONDS = 5.0  # for what ZeroMQ still has under way when its sender leaves


class SingleHostCommunicator(Communicator):
    def __init__(
        self,
        memory: GroupMemory,
        detector: FailureDetector,
        zmq: ZmqTransport | None,
        trace: Trace | None,
    ) -> None:
        super().__init__(detector, memory.sizes, trace)
        self.engine = Engine(memory.map(), memory.settings, self, checks, Work)
        self.all_gather_bytes = self.engine.all_gather_bytes
        if self.first_round_limit:
            self.exchange_plain = self.engine.exchange_plain
        self._memory, self._zmq, self._is_open = memory, zmq, True
        detector.begin(self.engine, self.engine.end)

    def _close_transports(self, flush: bool) -> None:
        self._is_open = False
        if self._zmq:
            self._zmq.close(flush)
        self._memory.close()

    def _swap(self, string: bytes) -> list[bytes]:
        """Every rank's string, of any length. Only a hook may call this."""
        step, strings = self.sizes.mailbox, [b""] * len(self.detector.global_ranks)
        for start in itertools.count(0, step):
            parts = self.engine.swap(string[start : start + step])
            strings = [*map(operator.add, strings, parts)]
            if max(map(len, parts)) < step:
                break
        return strings

    # The engine's hooks

    def explain(self, request: Request) -> MismatchError:
        call, ranks = collective(request), self.detector.global_ranks
        descriptions = self._swap(describe_call(call, self.detector.rank, ranks))
        return collective_mismatch(self.detector.name(call), ranks, descriptions)

    def find_overlap(self, request: Request) -> MismatchError | None:
        call, writes = collective(request), any(map(len, pieces(request)[1]))
        if not (found := overlap.find_overlap(tuple(self._swap(overlap.places_of(call, writes))))):
            return None
        ranks = name_ranks(self.detector.global_ranks[rank] for rank in found)
        return MismatchError(
            f"{self.detector.name(call)}: {ranks} passed the same shared memory, and the call "
            "writes to it; give each rank an output of its own, such as a copy"
        )

    def carry(self, request: Request) -> None:
        assert self._zmq
        call = collective(request)
        self._zmq.carry(
            *pieces(request),
            call.largest,
            reducer_of(call),
            check=self._payload_check(call),
            next_round=lambda: self.engine.swap(b""),
        )

    def send_payload(self, request: Request) -> None:
        assert self._zmq
        send, ((payload,), _) = message(request), pieces(request)
        assert send.peer is not None
        self._zmq.refuse_if_nested()
        try:
            self._zmq.send_message(send.peer, send.serial, payload)
        except BaseException:  # some of its frames may have gone
            self.engine.end()
            raise

    def fetch_payload(self, request: Request) -> None:
        assert self._zmq
        receive = message(request)
        assert receive.peer is not None
        self._zmq.refuse_if_nested()
        try:
            check = self._payload_check(receive)
            payload = self._zmq.receive_message(receive.peer, receive.serial, check)
        except BaseException:  # a payload may have been taken from the socket and lost
            self.engine.end()
            raise
        self.engine.deliver(request, payload)

    def _payload_check(self, request: Collective | Message) -> Callable[[int, float], None]:
        """Raises if waiting for a payload from a rank, for so many seconds now, is hopeless."""
        detector = self.detector
        call = request if isinstance(request, Collective) else None
        timeout, deadline = (call.timeout, call.deadline) if call else (None, None)

        def check(source: int, waited: float) -> None:
            in_flight = not call and waited < _IN_FLIGHT_SECONDS
            if source in detector.gone() and not (in_flight and detector.left_cleanly(source)):
                detector.blame(request, [source])
                detector.raise_if_failed()
            if waited >= detector.seconds if deadline is None else clock.monotonic() >= deadline:
                detector.fail(detector.timeout(request, timeout or detector.seconds, [source]))
            # What a live rank has sent is received even after another has failed the group.
            if not (in_flight and isinstance(detector.failure, RanksError) and self._is_open):
                detector.raise_if_failed()

        return check
