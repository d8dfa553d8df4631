"""One worker's end of RPC: makes calls, and takes in what arrives."""

from __future__ import annotations

import contextlib
import functools
import math
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from zmqdist.base.units import Timeout, to_seconds
from zmqdist.diagnostics import trace
from zmqdist.host.lifetime import Closer, Stage
from zmqdist.host.threads import is_held
from zmqdist.rendezvous.init_method import RendezvousParams
from zmqdist.rpc import crew, current, failures, messages
from zmqdist.rpc.calls import Call, Calls
from zmqdist.rpc.forks import Forks
from zmqdist.rpc.future import Future
from zmqdist.rpc.messages import Arrival, Head, decode_head
from zmqdist.rpc.options import RpcBackendOptions
from zmqdist.rpc.quiet import Quiet
from zmqdist.rpc.references import Id, References, Ticket
from zmqdist.rpc.rref import RRef
from zmqdist.rpc.serving import Request
from zmqdist.rpc.upkeep import Upkeep
from zmqdist.rpc.workers import Peer, Roster
from zmqdist.wire import endpoint as endpoints
from zmqdist.wire.reactor import Reactor
from zmqdist.wire.req_client import DisconnectedError, Resume

_PARTING_SECONDS = 0.2  # for handlers that are still running when the agent closes
_MOST_BLOCKING_SOCKETS = 8  # further handlers that wait share one socket, and need no descriptors

Function = Callable[..., Any]
Args = Sequence[Any]
Kwargs = Mapping[str, Any]


class Agent:
    def __init__(
        self, name: str, place: RendezvousParams, options: RpcBackendOptions, seconds: float
    ) -> None:
        """Meets the other workers within `seconds`. Their calls wait until `start`."""
        self._trace = trace.current()
        endpoint = endpoints.private()
        self.reactor = Reactor(endpoint, self._on_request, self._on_reply)
        try:
            self.roster = Roster(place, name, endpoint, seconds)
        except BaseException:
            self.reactor.close()
            raise
        self.references = References(place.rank)
        self.calls, self.forks, self.quiet = Calls(), Forks(self), Quiet(self)
        self.crew = crew.Crew(options.num_worker_threads, Upkeep(self).listen, self.reactor.wake)
        self.scopes: dict[int, Any] = {}
        """Autograd's contexts on this worker, by id."""
        self.stepping = threading.Lock()
        """Held by an optimizer's step, since several optimizers may share parameters."""
        self._default_seconds = to_seconds(options.rpc_timeout)
        self._refusal: Callable[[], Exception] | None = None
        self.close = Closer(self, Stage.GROUPS, self._close, self._disown)

    def seconds_for(self, timeout: Timeout) -> float:
        return self._default_seconds if timeout == -1 else to_seconds(timeout)

    def refuse_if_nested(self) -> None:
        """The threads that would answer a signal handler's call need the locks that it holds."""
        if is_held(self.calls.lock) or is_held(self.references.lock) or self.reactor.is_in_use():
            raise RuntimeError("RPC is in use by the call that this one has interrupted")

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

    def call_urgently(
        self, to: Peer, function: Function, *args: Any, seconds: float = math.inf
    ) -> Future[Any]:
        """For the agents' own business: outside any scope, and unseen by shutdown."""
        return self._post(*self._prepare(to, function, args, {}, seconds, crew.URGENT, own=True))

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
        crew.refuse_if_too_deep()
        depth = crew.URGENT if urgent else crew.depth()
        call, head, frames, listings = self._prepare(to, function, args, kwargs, seconds, depth)
        shares_socket = self.crew.blocked >= _MOST_BLOCKING_SOCKETS and crew.is_serving()
        if listings or to.gone or shares_socket:
            return self._post(call, head, frames, listings).wait()
        try:
            return self._request(call, head, frames)
        finally:
            self.calls.awaited.discard(call)  # wherever Ctrl-C came, shutdown must not wait for it

    def _request(self, call: Call, head: Head, frames: list[Any]) -> Any:
        to = call.to

        def check() -> None:
            if error := self._obstacle(call):
                raise error
            if to.has_ended():  # sooner than `gone`; the requester still looks for a last reply
                raise DisconnectedError

        try:
            self.calls.add(call)
            with crew.blocking():
                body = to.requester.request(frames, check, functools.partial(self._give_up, call))
        except DisconnectedError:
            raise to.failure(str(call)) from None
        except BaseException as error:
            if not call.overdue:  # so nobody is waiting for the reply
                if isinstance(error, Exception):  # no socket could be had
                    self.take_back(head, to)
                self.calls.end_if_open(call, error)
            raise
        try:
            reply = self._receive(decode_head(body[0]), body)
            call.note(reply)
            return self._result(reply)
        except BaseException as error:
            self.calls.end_if_open(call, error)
            raise
        finally:
            self.calls.end_if_open(call)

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
        self.refuse_if_nested()
        scope = None if own else current.scope.get()
        scope = None if scope is None or scope.closed else scope
        call = Call(to, function, seconds, scope, awaited=not own)
        head = Head(self.roster.me.rank, depth=depth, creates=creates)
        head.function = messages.name_of(function, to)
        request = None if head.function else function, args, kwargs
        stream, buffers, call.keeps = messages.pack(request, to, scope)
        head.scope = pickle.dumps(scope) if scope else None
        listings: list[Future[Any]] = []
        if call.keeps:
            head.tickets, listings = self.forks.export(call.keeps, to, kept_until_answered=True)
        frames = messages.frames_of(head, stream, buffers, to)
        if self._trace and not own:
            size = len(stream) + sum(map(len, buffers))
            call.details = {"bytes": size, "transport": head.transport}
            name = f"rpc {call.name}"
            call.on_end = self._trace.begin(self.roster.me.rank, name, call.details, to.rank)
        return call, head, frames, listings

    def _post(
        self, call: Call, head: Head, frames: list[Any], listings: list[Future[Any]]
    ) -> Future[Any]:
        future = call.future = Future()
        try:
            self.calls.add(call)
            if listings:  # the caller does not wait for those, and may overwrite its arrays at once
                self._send_after(listings, call, head, [bytes(frame) for frame in frames])
            else:
                self._send(call, head, frames)
        except BaseException:
            self.calls.awaited.discard(call)  # wherever Ctrl-C came, shutdown must not wait for it
            raise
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
        to, refused = call.to, False
        try:
            while to.gone or not self.reactor.request(to.endpoint, call.label, frames):
                refused = True
                if obstacle := self._obstacle(call):
                    raise obstacle
                with crew.blocking():
                    time.sleep(0.001)
                refused = False
        except Exception as error:
            self.take_back(head, to)
            self.calls.end_if_open(call, error.with_traceback(None))  # which holds the arguments
        except BaseException as error:
            self.calls.time_out(call, error)
            if refused:  # otherwise it may have left, and its loan may be in use
                self.take_back(head, to)
                self.calls.end_if_open(call)
            raise
        else:
            if to.gone or self._refusal:  # since a moment ago, so nobody else will fail this call
                self.calls.end_if_open(call, self._obstacle(call))

    def _obstacle(self, call: Call) -> Exception | None:
        """Why the call cannot go on waiting, if it cannot."""
        if self._refusal:
            return self._refusal()
        if call.to.gone:
            return call.to.failure(str(call))
        return call.timeout() if time.monotonic() >= call.deadline else None

    def _give_up(self, call: Call, resume: Resume) -> None:
        """The caller has stopped waiting, but the reply may still bring a loan or RRefs."""

        def check() -> None:
            if self._refusal or call.to.gone:
                raise DisconnectedError

        def discard_reply() -> None:
            with contextlib.suppress(Exception):  # there is nobody left to tell
                body = resume(check)
                self._receive(decode_head(body[0]), body)
            self.calls.end_if_open(call)

        call.overdue = True
        self.calls.time_out(call, sys.exc_info()[1])
        threading.Thread(target=discard_reply, name="zmqdist-rpc-late", daemon=True).start()

    # Taking in what arrives

    def _receive(self, head: Head, body: list[memoryview]) -> Arrival:
        rrefs = [RRef._admit(self, ticket) for ticket in head.tickets]
        return Arrival(head, body[1:], rrefs, self.roster.peers[head.sender])

    def _result(self, reply: Arrival) -> Any:
        if reply.head.failed:
            raise failures.rebuild(reply.unpack())
        return reply.unpack()

    def _on_request(self, envelope: list[memoryview], body: list[memoryview]) -> None:
        head = decode_head(body[0])
        if head.tickets and self.roster.peers[head.sender].gone:
            return  # its sender's RRefs went with it, so their objects may have been freed
        self.crew.add(Request(self, envelope, self._receive(head, body)), head.depth)

    def _on_reply(self, envelope: list[memoryview], body: list[memoryview]) -> None:
        reply = self._receive(decode_head(body[0]), body)
        self.crew.add(functools.partial(self._complete, bytes(envelope[0]), reply))

    def _complete(self, label: bytes, reply: Arrival) -> None:
        """The call stays open until now, so that `close` finds it if this job never runs."""
        call = self.calls.take(label)
        if call is None:
            return
        call.note(reply)
        try:
            value = reply.unpack()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the loan and the RRefs
            self.calls.end(call, None, error)
        else:
            failed = reply.head.failed
            self.calls.end(call, *((None, failures.rebuild(value)) if failed else (value, None)))

    # Ending

    def _close(self) -> None:
        self._refusal = current.not_initialized
        self.crew.stop(_PARTING_SECONDS)
        self.reactor.close()
        self.calls.cut_short()
        self.references.close(current.not_initialized())
        self.scopes.clear()
        for peer in self.roster.peers:
            peer.close()
        if current.agent is self:
            current.agent = None

    def _disown(self) -> None:
        problem = "RPC belongs to the process that started it; a forked child cannot use it"
        self._refusal = lambda: RuntimeError(problem)
