"""Runs the calls and control messages that come in, and replies to each exactly once."""

from __future__ import annotations

import functools
import pickle
from typing import Any, NamedTuple

from zmqdist.base.futures import Future
from zmqdist.rpc.agent import messages
from zmqdist.rpc.agent.messages import Header, Received, decode_header
from zmqdist.rpc.core import reentry
from zmqdist.rpc.core.control import Dispatcher
from zmqdist.rpc.core.scope import Scope, current_scope
from zmqdist.rpc.core.thread_pool import ThreadPool
from zmqdist.rpc.functions import DeferredResult, run
from zmqdist.rpc.rref.context import RRefContext
from zmqdist.serialization import exceptions
from zmqdist.wire.channels import Message
from zmqdist.wire.reactor import Reactor


class Server(NamedTuple):
    reactor: Reactor
    pool: ThreadPool
    rrefs: RRefContext
    dispatcher: Dispatcher

    def on_request(self, message: Message) -> None:
        """Called by the reactor. Unpickling may run user code, so that is left to the pool."""
        header = decode_header(message.body[0])
        if header.forks and self.rrefs.workers.peers[header.sender].gone:
            return  # the sender's references ended with it, so their objects may have been freed
        received = Received(header, message.body, self.rrefs)
        self.pool.add(_Request(self, message.envelope, received), header.depth, header.creates)


class _Request:
    """A task for the thread pool: one request, from unpickling it to sending its reply."""

    def __init__(self, server: Server, envelope: list[memoryview], received: Received) -> None:
        self._server, self._envelope, self._received = server, envelope, received
        self._scope: Scope | None = None
        self._answered = False
        creates = received.header.creates
        self._entry = server.rrefs.table.entry(creates) if creates else None
        if self._entry:
            self._entry.requested = True

    def __call__(self) -> None:
        token = None
        try:
            # A sender that has gone would never close the scope.
            if self._received.header.scope and not self._received.sender.gone:
                self._scope = pickle.loads(self._received.header.scope)
                token = current_scope.set(self._scope)
            result = self._run()
            if type(result) is DeferredResult:
                result.future.add_done_callback(self._finish_with)
                return
        except BaseException as error:
            self._finish(None, error)
        else:
            self._finish(result, None)
        finally:
            if token:
                current_scope.reset(token)

    def _run(self) -> Any:
        header = self._received.header
        if header.is_control:
            return self._server.dispatcher.dispatch(self._received.unpack())
        function, args, kwargs = self._received.unpack()
        return run(messages.named(*header.function) if header.function else function, args, kwargs)

    def _finish_with(self, future: Any) -> None:
        if reentry.is_reentered():  # a finalizer has completed the future
            self._server.pool.add(functools.partial(self._finish_with, future))
            return
        if issubclass(type(future), Future):  # raising its error would keep this request alive
            self._finish(future._value, future._error)
            return
        try:
            result = future.result() if hasattr(future, "result") else future.value()
        except BaseException as error:
            self._finish(None, error)
        else:
            self._finish(result, None)

    def _finish(self, result: Any, error: BaseException | None) -> None:
        if self._answered:  # a future of the handler's own making may call back twice
            return
        self._answered = True
        if self._entry:  # for `remote`, the value stays here and the reply is empty
            entry, self._entry = self._entry, None
            # Store a copy of the error, since the original's traceback holds the arguments.
            stored = None if error is None else exceptions.rebuild(self._describe(error))
            entry.value._try_complete(result, stored)
            result = error = None
        try:
            self._reply(result if error is None else self._describe(error), error is not None)
        except BaseException as unpicklable:
            self._reply(self._describe(unpicklable), failed=True)

    def _describe(self, error: BaseException) -> exceptions.RemoteException:
        worker = str(self._server.rrefs.workers.me)
        return exceptions.describe(error, worker, self._received.sender.receiver)

    def _reply(self, value: Any, failed: bool) -> None:
        rrefs, caller = self._server.rrefs, self._received.sender
        if caller.gone:
            return
        scope = None if failed or not self._scope or self._scope.closed else self._scope
        stream, buffers, references = messages.pack(value, caller, scope)
        header = Header(rrefs.workers.me.rank, failed=failed)
        if references:
            header.forks, confirmations = rrefs.fork(references, caller, kept_until_answered=False)
            for confirmation in confirmations:
                confirmation._await(None)
        frames = messages.frames_of(header, stream, buffers, caller)
        if not self._server.reactor.reply(self._envelope, frames):
            messages.release_unsent(header, caller, rrefs)
