"""Runs one request that has come in, and answers it."""

from __future__ import annotations

import pickle
from typing import TYPE_CHECKING, Any

from zmqdist.base.futures import Future
from zmqdist.rpc import current, failures, messages
from zmqdist.rpc.functions import Later, run
from zmqdist.rpc.messages import Arrival, Head

if TYPE_CHECKING:
    from zmqdist.rpc.agent import Agent


class Request:
    def __init__(self, agent: Agent, envelope: list[memoryview], arrival: Arrival) -> None:
        self._agent, self._envelope, self._arrival = agent, envelope, arrival
        self._scope: current.Scope | None = None
        self._answered = False
        creates = arrival.head.creates
        self._entry = agent.references.entry(creates) if creates else None
        if self._entry:
            self._entry.requested = True

    def __call__(self) -> None:
        token = None
        try:
            # A sender that has gone would never close the scope.
            if self._arrival.head.scope and not self._arrival.sender.gone:
                self._scope = pickle.loads(self._arrival.head.scope)
                token = current.scope.set(self._scope)
            result = self._run()
            if type(result) is Later:
                result.future.add_done_callback(self._finish_with)
                return
        except BaseException as error:
            self._finish(None, error)
        else:
            self._finish(result, None)
        finally:
            if token:
                current.scope.reset(token)

    def _run(self) -> Any:
        function, args, kwargs = self._arrival.unpack()
        name = self._arrival.head.function
        return run(messages.named(*name) if name else function, args, kwargs)

    def _finish_with(self, future: Any) -> None:
        if issubclass(type(future), Future):  # raising its error would tie this request to it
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
        if self._entry:  # the value stays here, and the creator only learns that it has been made
            entry, self._entry = self._entry, None
            # A copy, because the original's traceback would keep the arguments for as long.
            entry.value._offer(result, None if error is None else self._copy(error))
            result = error = None
        try:
            self._answer(result if error is None else self._describe(error), error is not None)
        except BaseException as unpicklable:
            self._answer(self._describe(unpicklable), failed=True)

    def _copy(self, error: BaseException) -> Exception:
        return failures.rebuild(self._describe(error))

    def _describe(self, error: BaseException) -> failures.Failure:
        same_program = self._arrival.sender.main_names is not None
        return failures.describe(error, str(self._agent.roster.me), same_program)

    def _answer(self, value: Any, failed: bool) -> None:
        agent, caller = self._agent, self._arrival.sender
        if caller.gone:
            return
        scope = None if failed or not self._scope or self._scope.closed else self._scope
        stream, buffers, rrefs = messages.pack(value, caller, scope)
        head = Head(agent.roster.me.rank, failed=failed)
        if rrefs:
            head.tickets, listings = agent.forks.export(rrefs, caller, kept_until_answered=False)
            for listing in listings:
                listing._await(None)
        if not agent.reactor.reply(
            self._envelope, messages.frames_of(head, stream, buffers, caller)
        ):
            agent.take_back(head, caller)
