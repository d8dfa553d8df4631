"""One worker's end of RPC: makes calls, takes in what arrives, and watches the other workers."""

from __future__ import annotations

import contextlib
import functools
import math
import pickle
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from zmqdist.host import folder
from zmqdist.host.lifetime import Closer, Stage
from zmqdist.rpc import crew, current, failures, messages
from zmqdist.rpc.calls import Call, Calls
from zmqdist.rpc.forks import Forks
from zmqdist.rpc.future import Future
from zmqdist.rpc.messages import Arrival, Head
from zmqdist.rpc.options import RpcBackendOptions
from zmqdist.rpc.quiet import Quiet
from zmqdist.rpc.references import Id, References, Ticket
from zmqdist.rpc.rref import RRef
from zmqdist.rpc.serving import Request
from zmqdist.rpc.workers import Peer, Roster
from zmqdist.store.rendezvous import Place
from zmqdist.units import Timeout, to_seconds
from zmqdist.wire import endpoint as endpoints
from zmqdist.wire.requester import DisconnectedError, Resume
from zmqdist.wire.switchboard import Switchboard

_TRIM_SECONDS = 1.0
_PARTING_SECONDS = 0.2  # for handlers that are still running when the agent closes

Function = Callable[..., Any]
Args = Sequence[Any]
Kwargs = Mapping[str, Any]


class Agent:
    def __init__(self, name: str, place: Place, options: RpcBackendOptions, seconds: float) -> None:
        """Meets the other workers within `seconds`. Their calls wait until `start`."""
        endpoint = endpoints.private()
        self.switchboard = Switchboard(endpoint, self._on_request, self._on_reply)
        try:
            self.roster = Roster(place, name, endpoint, seconds)
        except BaseException:
            self.switchboard.close()
            raise
        self.references = References(place.rank)
        self.calls, self.forks, self.quiet = Calls(), Forks(self), Quiet(self)
        self.crew = crew.Crew(options.num_worker_threads, self._listen, self.switchboard.wake)
        self.scopes: dict[int, Any] = {}
        """Autograd's contexts on this worker, by id."""
        self.stepping = threading.Lock()
        """Held by an optimizer's step, since several optimizers may share parameters."""
        self._default_seconds = to_seconds(options.rpc_timeout)
        self._tick = 0.02 + 0.0005 * place.size
        self._tick_at = self._trim_at = 0.0
        self._refusal: Callable[[], Exception] | None = None
        self.close = Closer(self, Stage.GROUPS, self._close, self._disown)

    def seconds_for(self, timeout: Timeout) -> float:
        return self._default_seconds if timeout == -1 else to_seconds(timeout)

    def census(self) -> dict[str, int]:
        """What is being kept for somebody. All zeros once a job's work is done and dropped."""
        return {
            "contexts": len(self.scopes),
            "owned": len(self.references),
            "forks": len(self.references.held),
            "calls": len(self.calls),
            "loans": sum(peer.lender.outstanding() for peer in self.roster.peers),
        }

    # Making calls. An urgent one does not wait for a free handler thread.

    def call(
        self, to: Peer, function: Function, args: Args, kwargs: Kwargs, seconds: float
    ) -> Future[Any]:
        return self._post(*self._prepare(to, function, args, kwargs, seconds, crew.depth()))

    def call_urgently(self, to: Peer, function: Function, *args: Any) -> Future[Any]:
        """For the agents' own business: outside any scope, with no timeout, unseen by shutdown."""
        return self._post(*self._prepare(to, function, args, {}, math.inf, crew.URGENT, own=True))

    def create(
        self, to: Peer, function: Function, args: Args, kwargs: Kwargs, seconds: float
    ) -> RRef[Any]:
        id = self.references.new_id()
        prepared = self._prepare(to, function, args, kwargs, seconds, crew.depth(), creates=id)
        rref = RRef._admit(self, Ticket(to.rank, id, None if to is self.roster.me else id))
        prepared[0].keeps.append(rref)
        rref._creation = self._post(*prepared)
        return rref

    def call_blocking(
        self,
        to: Peer,
        function: Function,
        args: Args,
        kwargs: Kwargs,
        seconds: float,
        urgent: bool = False,
    ) -> Any:
        depth = crew.URGENT if urgent else crew.depth()
        call, head, frames, listings = self._prepare(to, function, args, kwargs, seconds, depth)
        if listings or to.gone:
            return self._post(call, head, frames, listings).wait()

        def check() -> None:
            self._check_reachable(call)
            if time.monotonic() >= call.deadline:
                raise call.timeout()

        self.calls.add(call)
        try:
            with crew.blocking():
                body = to.requester.request(frames, check, functools.partial(self._give_up, call))
        except DisconnectedError:
            raise to.failure(str(call)) from None
        try:
            return self._result(self._receive(body))
        finally:
            self._end(call)

    def take_back(self, head: Head, to: Peer) -> None:
        """Undo what was set aside for a message that did not leave."""
        self.forks.unsent(head.tickets)
        if head.loan:
            to.lender.recall(head.loan)

    def _prepare(
        self,
        to: Peer,
        function: Function,
        args: Args,
        kwargs: Kwargs,
        seconds: float,
        depth: int,
        creates: Id | None = None,
        own: bool = False,
    ) -> tuple[Call, Head, list[Any], list[Future[Any]]]:
        if self._refusal:
            raise self._refusal()
        scope = None if own else current.scope.get()
        scope = None if scope is None or scope.closed else scope
        call = Call(to, function, seconds, scope, awaited=not own)
        stream, buffers, call.keeps = messages.pack((function, args, kwargs), to, scope)
        head = Head(self.roster.me.rank, depth=depth, creates=creates)
        head.scope = pickle.dumps(scope) if scope else None
        listings: list[Future[Any]] = []
        if call.keeps:
            head.tickets, listings = self.forks.export(call.keeps, to, kept_until_answered=True)
        return call, head, messages.frames_of(head, stream, buffers, to), listings

    def _post(
        self, call: Call, head: Head, frames: list[Any], listings: list[Future[Any]]
    ) -> Future[Any]:
        future = call.future = Future()
        self.calls.add(call)
        if listings:  # the caller does not wait for those, and may overwrite its arrays at once
            self._send_after(listings, call, head, [bytes(frame) for frame in frames])
        else:
            self._send(call, head, frames)
        return future

    def _send_after(self, listings: list[Future[Any]], *message: Any) -> None:
        while listings and listings[-1].done():
            listings.pop()
        if listings:
            listings[-1].add_done_callback(lambda _: self._send_after(listings, *message))
        else:
            self._send(*message)

    def _send(self, call: Call, head: Head, frames: list[Any]) -> None:
        """Blocks while the callee is too far behind: back-pressure, rather than a lost message."""
        to = call.to
        try:
            while to.gone or not self.switchboard.request(to.endpoint, call.label, frames):
                self._check_reachable(call)
                if time.monotonic() >= call.deadline:
                    raise call.timeout()
                with crew.blocking():
                    time.sleep(0.001)
            if to.gone or self._refusal:  # since a moment ago, so nobody else will fail this call
                self._check_reachable(call)
        except BaseException as error:
            self.take_back(head, to)
            self._end(call, error)
            if not isinstance(error, Exception):
                raise

    def _check_reachable(self, call: Call) -> None:
        if self._refusal:
            raise self._refusal()
        if call.to.gone:
            raise call.to.failure(str(call))

    def _end(self, call: Call, error: BaseException | None = None) -> None:
        if self.calls.take(call.label):
            self.calls.end(call, None, error)

    def _give_up(self, call: Call, resume: Resume) -> None:
        """The caller has stopped waiting, but the reply may still bring a loan or RRefs."""

        def discard_reply() -> None:
            with contextlib.suppress(RuntimeError, DisconnectedError):
                self._receive(resume(lambda: self._check_reachable(call)))
            self._end(call)

        self.calls.time_out(call)
        threading.Thread(target=discard_reply, name="zmqdist-rpc-late", daemon=True).start()

    # Taking in what arrives

    def _receive(self, body: list[memoryview]) -> Arrival:
        head = messages.decode_head(body[0])
        rrefs = [RRef._admit(self, ticket) for ticket in head.tickets]
        return Arrival(head, body[1:], rrefs, self.roster.peers[head.sender])

    def _result(self, reply: Arrival) -> Any:
        if reply.head.failed:
            raise failures.rebuild(reply.unpack())
        return reply.unpack()

    def _on_request(self, envelope: list[memoryview], body: list[memoryview]) -> None:
        arrival = self._receive(body)
        self.crew.add(Request(self, envelope, arrival), arrival.head.depth)

    def _on_reply(self, envelope: list[memoryview], body: list[memoryview]) -> None:
        reply = self._receive(body)
        if call := self.calls.take(bytes(envelope[0])):
            self.crew.add(functools.partial(self._complete, call, reply))

    def _complete(self, call: Call, reply: Arrival) -> None:
        try:
            value = reply.unpack()
        except Exception as error:
            self.calls.end(call, None, error)
        else:
            failed = reply.head.failed
            self.calls.end(call, *((None, failures.rebuild(value)) if failed else (value, None)))

    # Keeping house, on whichever thread is listening

    def _listen(self, wait: bool, take_requests: bool) -> None:
        now = time.monotonic()
        if now >= self._tick_at:
            self._tick_at = now + self._tick
            wait = False
            self._keep_house(now)
        self.switchboard.listen(self._tick_at - now if wait else 0, take_requests)

    def _keep_house(self, now: float) -> None:
        """Whatever may run a user's callback or finalizer becomes a job."""
        for peer in self.roster.peers:
            if peer.suspect and not peer.gone:  # a tick later, so that its last replies are read
                peer.gone = True
                self.crew.add(functools.partial(self._forget, peer))
            elif not peer.gone and peer is not self.roster.me:
                peer.suspect = peer.has_ended()
        for call in self.calls.overdue(now):
            self.crew.add(functools.partial(self.calls.time_out, call))
        if self.forks.has_work(now):
            self.crew.add(self.forks.work)
        if self.quiet.has_questions():
            self.crew.add(self.quiet.answer)
        if now >= self._trim_at:
            self._trim_at = now + _TRIM_SECONDS
            for peer in self.roster.peers:
                peer.lender.trim()
                peer.borrower.trim()

    def _forget(self, peer: Peer) -> None:
        for call in self.calls.take_all(
            peer
        ):  # one job each, since a callback may wait for another
            self.crew.add(functools.partial(self.calls.end, call, None, peer.failure(str(call))))
        self.crew.add(functools.partial(self._clear_up_after, peer))
        self.switchboard.wake()

    def _clear_up_after(self, peer: Peer) -> None:
        peer.close()
        self.forks.forget(peer)
        for id, scope in list(self.scopes.items()):
            if scope.creator == peer.rank:
                scope.closed = True
                self.scopes.pop(id, None)
        folder.sweep()

    def _close(self) -> None:
        self._refusal = current.not_initialized
        self.crew.stop(_PARTING_SECONDS)
        self.switchboard.close()
        for call in self.calls.take_all():
            self.calls.end(call, None, RuntimeError(f"{call} was cut short by shutdown"))
        self.references.close(current.not_initialized())
        self.scopes.clear()
        for peer in self.roster.peers:
            peer.close()
        if current.agent is self:
            current.agent = None

    def _disown(self) -> None:
        problem = "RPC belongs to the process that started it; a forked child cannot use it"
        self._refusal = lambda: RuntimeError(problem)
