"""Sends this worker's calls, and takes in their replies.

Every call is prepared in the same way, and has one `Call` with one deadline. It then takes one of
two sockets. An asynchronous call goes through the reactor's dealer, and the thread pool completes
its future. A blocking call has a REQ socket to itself and reads its own reply, which saves waking a
second thread; bench/test_rpc.py shows the difference. It uses the dealer too if either end is short
of descriptors, since ZeroMQ aborts a process that cannot accept a connection.

A call that has interrupted RPC itself (see core/reentry.py) is left for the listener to send.
"""

from __future__ import annotations

import contextlib
import functools
import math
import pickle
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from zmqdist.base import clock
from zmqdist.base.units import Timeout, to_seconds
from zmqdist.diagnostics.trace import Trace
from zmqdist.host.threads import Daemon
from zmqdist.rpc.agent import messages
from zmqdist.rpc.agent.messages import Header, Received, decode_header
from zmqdist.rpc.core import reentry, thread_pool
from zmqdist.rpc.core.calls import Call, Calls
from zmqdist.rpc.core.control import Dispatcher
from zmqdist.rpc.core.future import Future
from zmqdist.rpc.core.scope import Scopes, current_scope
from zmqdist.rpc.core.thread_pool import URGENT, ThreadPool
from zmqdist.rpc.core.workers import Peer, Workers
from zmqdist.rpc.rref.context import Args, Function, Kwargs, RRefContext
from zmqdist.rpc.rref.rref import RRef, public_rref
from zmqdist.rpc.rref.table import ForkData, Id
from zmqdist.serialization import exceptions
from zmqdist.wire.channels import Message
from zmqdist.wire.reactor import Reactor
from zmqdist.wire.req_client import DisconnectedError, Resume

_MOST_BLOCKING_SOCKETS = 8  # further handlers that wait use the dealer, and need no descriptors


class _Outgoing(NamedTuple):
    call: Call
    header: Header
    frames: list[Any]
    confirmations: list[Future[Any]]
    """From the owners of the references in the frames. All must be done before those may leave."""

    def copied(self) -> _Outgoing:
        """For a call that leaves later, although its caller may reuse its arrays now."""
        return self._replace(frames=[bytes(frame) for frame in self.frames])


class Client:
    def __init__(
        self,
        workers: Workers,
        reactor: Reactor,
        pool: ThreadPool,
        dispatcher: Dispatcher,
        default_seconds: float,
        trace: Trace | None,
    ) -> None:
        self.calls = Calls()
        self.rrefs = RRefContext(workers, self, Scopes(str(workers.me), dispatcher), dispatcher)
        self.refusal: Callable[[], Exception] | None = None
        """Once this is set, it makes the error with which every call fails."""
        self._workers, self._me, self._reactor, self._pool = workers, workers.me, reactor, pool
        self.default_seconds, self._trace = default_seconds, trace
        self._postponed: deque[_Outgoing] = deque()

    def seconds_for(self, timeout: Timeout) -> float:
        return self.default_seconds if timeout == -1 else to_seconds(timeout)

    def refuse_if_stopped(self) -> None:
        if self.refusal:
            raise self.refusal()

    def call_async(
        self, to: Peer, function: Function, args: Args, kwargs: Kwargs, seconds: float
    ) -> Future[Any]:
        return self._start(self._prepare(to, function, args, kwargs, seconds, thread_pool.depth()))

    def call_remote(
        self, to: Peer, function: Function, args: Args, kwargs: Kwargs, seconds: float
    ) -> RRef[Any]:
        id = self.rrefs.table.new_id()
        outgoing = self._prepare(to, function, args, kwargs, seconds, thread_pool.depth(), id)
        reference = self.rrefs.receive(ForkData(to.rank, id, None if to is self._me else id))
        outgoing.call.keeps.append(reference)
        reference.creation = self._start(outgoing)
        return public_rref(reference)

    def call_sync(
        self,
        to: Peer,
        function: Function,
        args: Args,
        kwargs: Kwargs,
        seconds: float,
        urgent: bool = False,
    ) -> Any:
        """An `urgent` call does not wait for a free place in the callee's thread pool."""
        if reentry.is_reentered():
            raise reentry.refusal()
        thread_pool.refuse_if_too_deep()
        depth = URGENT if urgent else thread_pool.depth()
        outgoing = self._prepare(to, function, args, kwargs, seconds, depth)
        shares_socket = self._pool.blocked >= _MOST_BLOCKING_SOCKETS and thread_pool.is_serving()
        if outgoing.confirmations or to.gone or shares_socket:
            return self._start(outgoing).wait()
        idle = to.req_client.take_idle()
        if not (idle or self._workers.can_connect_again(to)):
            return self._start(outgoing).wait()
        try:
            return self._request(outgoing, idle)
        finally:  # wherever Ctrl-C came, shutdown must not wait for this call
            self.calls.awaited.discard(outgoing.call)

    def send_control(self, to: Peer, message: object, seconds: float = math.inf) -> Future[Any]:
        self.refuse_if_stopped()
        call = Call(to, message, seconds, scope=None, awaited=False)
        header = Header(self._me.rank, depth=URGENT, is_control=True)
        return self._start(self._encode(call, header, message))

    def on_reply(self, message: Message) -> None:
        """Called by the reactor. Unpickling may run user code, so that is left to the pool."""
        label = bytes(message.envelope[0])
        task = functools.partial(self._complete, label, self._receive(message.body))
        self._pool.add(task, URGENT, label)

    def send_postponed(self) -> None:
        """Called by the listener, which must not block. What a callee cannot take yet is kept."""
        if not self._postponed:
            return
        behind: set[Peer] = set()
        for _ in range(len(self._postponed)):
            outgoing = self._postponed.popleft()
            if outgoing.call.to in behind or not self._send_or_fail(outgoing):
                behind.add(outgoing.call.to)
                self._postponed.append(outgoing)

    # Preparing a call

    def _prepare(
        self,
        to: Peer,
        function: Function,
        args: Args,
        kwargs: Kwargs,
        seconds: float,
        depth: int,
        creates: Id | None = None,
    ) -> _Outgoing:
        self.refuse_if_stopped()
        scope = current_scope.get()
        scope = None if scope is None or scope.closed else scope
        call = Call(to, function, seconds, scope, awaited=True)
        name = messages.name_of(function, to)
        header = Header(self._me.rank, depth=depth, creates=creates, function=name)
        header.scope = pickle.dumps(scope) if scope else None
        return self._encode(call, header, (None if name else function, args, kwargs))

    def _encode(self, call: Call, header: Header, payload: object) -> _Outgoing:
        to = call.to
        stream, buffers, call.keeps = messages.pack(payload, to, call.scope)
        confirmations: list[Future[Any]] = []
        if call.keeps:
            header.forks, confirmations = self.rrefs.fork(call.keeps, to, kept_until_answered=True)
        frames = messages.frames_of(header, stream, buffers, to)
        if self._trace and not header.is_control:
            size = len(stream) + sum(map(len, buffers))
            call.details = {"bytes": size, "transport": header.transport}
            name = f"rpc {call.name}"
            call.on_end = self._trace.begin(self._me.rank, name, call.details, to.rank)
        return _Outgoing(call, header, frames, confirmations)

    def _reason_to_stop(self, call: Call) -> Exception | None:
        """Why the call cannot go on waiting, if it cannot."""
        if self.refusal:
            return self.refusal()
        if call.to.gone:
            return call.to.failure(str(call))
        return call.timeout() if clock.monotonic() >= call.deadline else None

    def _receive(self, body: list[memoryview], call: Call | None = None) -> Received:
        reply = Received(decode_header(body[0]), body, self.rrefs)
        if call:
            _trace_reply(call, reply)
        return reply

    # On a REQ socket

    def _request(self, outgoing: _Outgoing, idle: Any) -> Any:
        call, to = outgoing.call, outgoing.call.to

        def check() -> None:
            if error := self._reason_to_stop(call):
                raise error
            if to.has_ended():  # known sooner than `gone`; the socket still looks for a last reply
                raise DisconnectedError

        try:
            self.calls.add(call)
            with thread_pool.blocking():
                give_up = functools.partial(self._give_up, call)
                body = to.req_client.request(outgoing.frames, check, give_up, idle)
        except DisconnectedError:
            raise to.failure(str(call)) from None
        except BaseException as error:
            if not call.overdue:  # the request was not sent, so no thread waits for its reply
                if isinstance(error, Exception):  # no socket could be opened
                    messages.release_unsent(outgoing.header, to, self.rrefs)
                self.calls.end_if_open(call, error)
            raise
        try:
            return _result_of(self._receive(body, call))
        except BaseException as error:
            self.calls.end_if_open(call, error)
            raise
        finally:
            self.calls.end_if_open(call)

    def _give_up(self, call: Call, resume: Resume) -> None:
        """The caller has stopped waiting. A thread takes over, to release what the reply brings."""

        def check() -> None:
            if self.refusal or call.to.gone:
                raise DisconnectedError

        def discard_reply() -> None:
            with contextlib.suppress(Exception):  # there is nobody left to tell
                self._receive(resume(check))
            self.calls.end_if_open(call)

        call.overdue = True
        self.calls.time_out(call, sys.exc_info()[1])
        Daemon("zmqdist-rpc-late", discard_reply).start()

    # Through the reactor

    def _start(self, outgoing: _Outgoing) -> Future[Any]:
        call = outgoing.call
        future = call.future = Future()
        try:
            self.calls.add(call)
            if outgoing.confirmations:
                self._send_when_confirmed(outgoing.copied())
            else:
                self._send(outgoing)
            call.thread = None
        except BaseException:  # wherever Ctrl-C came, shutdown must not wait for this call
            self.calls.awaited.discard(call)
            raise
        return future

    def _send_when_confirmed(self, outgoing: _Outgoing) -> None:
        pending = outgoing.confirmations
        while pending and pending[-1].done():
            pending.pop()
        if pending:
            pending[-1].add_done_callback(lambda _: self._send_when_confirmed(outgoing))
        else:
            self._send(outgoing)

    def _send(self, outgoing: _Outgoing) -> None:
        """Blocks while the callee is too far behind, so that no message is lost."""
        call, header = outgoing.call, outgoing.header
        to, refused = call.to, False
        try:
            while not self._try_to_send(outgoing):
                refused = True
                if reason := self._reason_to_stop(call):
                    raise reason
                with thread_pool.blocking():
                    time.sleep(0.001)
                refused = False
        except Exception as error:
            messages.release_unsent(header, to, self.rrefs)
            # Without the traceback, which would keep the arguments alive.
            self.calls.end_if_open(call, error.with_traceback(None))
        except BaseException as error:
            self.calls.time_out(call, error)
            if refused:  # otherwise it may have left, and its loan may be in use
                messages.release_unsent(header, to, self.rrefs)
                self.calls.end_if_open(call)
            raise
        else:
            if to.gone or self.refusal:  # it happened just now, so no other thread fails this call
                self.calls.end_if_open(call, self._reason_to_stop(call))

    def _try_to_send(self, outgoing: _Outgoing) -> bool:
        call = outgoing.call
        if call.to.gone:
            return False
        if reentry.is_reentered():
            self._postponed.append(outgoing.copied())
            return True
        return self._reactor.request(call.to.endpoint, call.label, outgoing.frames)

    def _send_or_fail(self, outgoing: _Outgoing) -> bool:
        """For the listener. False if the call must be tried again later."""
        call, header, frames, _ = outgoing
        if not call.to.gone and self._reactor.request(call.to.endpoint, call.label, frames):
            return True
        if reason := self._reason_to_stop(call):
            messages.release_unsent(header, call.to, self.rrefs)
            fail = functools.partial(self.calls.end_if_open, call, reason)
            self._pool.add(fail, URGENT, call.label)
            self._reactor.wake()
        return reason is not None

    def _complete(self, label: bytes, reply: Received) -> None:
        """The call stays open until now, so that shutdown can fail it if this task never runs."""
        call = self.calls.take(label)
        if call is None:
            return
        _trace_reply(call, reply)
        try:
            value = reply.unpack()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the loan and the references
            self.calls.end(call, None, error)
        else:
            failed = reply.header.failed
            self.calls.end(call, *((None, exceptions.rebuild(value)) if failed else (value, None)))


def _result_of(reply: Received) -> Any:
    if reply.header.failed:
        raise exceptions.rebuild(reply.unpack())
    return reply.unpack()


def _trace_reply(call: Call, reply: Received) -> None:
    if call.details:
        call.details.update(reply_bytes=reply.size(), reply_transport=reply.header.transport)
