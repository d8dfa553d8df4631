"""Makes the parts of one worker's RPC, connects them, and closes them."""

from __future__ import annotations

import threading

from zmqdist.base import clock
from zmqdist.base.units import to_seconds
from zmqdist.diagnostics import trace
from zmqdist.host.lifetime import Closer, Stage
from zmqdist.rendezvous.init_method import RendezvousParams
from zmqdist.rpc.agent.client import Client
from zmqdist.rpc.agent.housekeeping import Housekeeping
from zmqdist.rpc.agent.server import Server
from zmqdist.rpc.core import reentry
from zmqdist.rpc.core.control import Dispatcher
from zmqdist.rpc.core.current import Current, inherited, not_initialized
from zmqdist.rpc.core.future import Future
from zmqdist.rpc.core.options import RpcBackendOptions
from zmqdist.rpc.core.termination import TerminationDetector
from zmqdist.rpc.core.thread_pool import ThreadPool
from zmqdist.rpc.core.workers import Workers
from zmqdist.rpc.rref.context import current_context
from zmqdist.wire import endpoint as endpoints
from zmqdist.wire.reactor import Reactor

_CLOSING_SECONDS = 0.2  # for handlers that are still running when the agent closes


class Agent:
    def __init__(
        self, name: str, params: RendezvousParams, options: RpcBackendOptions, seconds: float
    ) -> None:
        """Wait up to `seconds` for the other workers. Their calls are queued until `start`."""
        tracer, endpoint = trace.current(), endpoints.private()
        self.reactor = Reactor(endpoint)
        try:
            self.workers = workers = Workers(params, name, endpoint, self.reactor, seconds)
        except BaseException:
            self.reactor.close()
            raise
        self.pool = pool = ThreadPool(options.num_worker_threads, self.reactor.wake)
        dispatcher, timeout = Dispatcher(), to_seconds(options.rpc_timeout)
        self.client = client = Client(workers, self.reactor, pool, dispatcher, timeout, tracer)
        self.rrefs, self.scopes = client.rrefs, client.rrefs.scopes
        self.termination = TerminationDetector(workers, client.calls, pool, client, dispatcher)
        self.on_request = Server(self.reactor, pool, self.rrefs, dispatcher).on_request
        self.optimizer_lock = threading.Lock()
        """Held by an optimizer's step, since several optimizers may share parameters."""
        self._housekeeping = Housekeeping(
            workers, pool, client.calls, self.rrefs, self.scopes, self.termination
        )
        self._trace = tracer
        self._check = self._needs_this_thread  # one object, which `Current.clear` can recognize
        self._closer = Closer(self, Stage.GROUPS, self._close, self._disown)

    def start(self) -> None:
        """Become this process's agent, and begin to serve calls."""
        with reentry.needing_this_thread():
            reentry.current_check.value = self._check
            current_agent.value, current_context.value = self, self.rrefs
            self.pool.start(self._listen)

    def close(self) -> None:
        try:
            self._closer()
        finally:  # in a forked child, or while another thread is closing, that has done nothing
            self._stop_being_current()

    def outstanding(self) -> dict[str, int]:
        """What this worker is keeping for others. All are zero once a job's results are dropped."""
        return {
            "contexts": len(self.scopes),
            "owned": len(self.rrefs.table),
            "forks": len(self.rrefs.held),
            "calls": len(self.client.calls),
            "loans": sum(peer.lender.outstanding() for peer in self.workers.peers),
        }

    def _needs_this_thread(self) -> bool:
        return (
            self.reactor.is_in_use()
            or self.pool.is_starting_this_thread()
            or (self._trace is not None and self._trace.is_in_use())
        )

    def _listen(self, wait: bool, take_requests: bool) -> None:
        """The thread pool's leader calls this whenever it has no task."""
        self.client.send_postponed()
        seconds = self._housekeeping.due_at - clock.monotonic()
        if seconds <= 0:
            self._housekeeping.tick()
        on_request = self.on_request if take_requests else None
        self.reactor.listen(max(seconds, 0) if wait else 0, on_request, self.client.on_reply)

    def _close(self) -> None:
        self.client.refusal = not_initialized
        with reentry.needing_this_thread():  # nothing else will complete the futures now
            self.pool.stop(_CLOSING_SECONDS)
            self.reactor.close()
            callbacks = self.client.calls.cut_short()
            self.rrefs.table.close(not_initialized())
        for run in callbacks:
            run()
        self.scopes.clear()
        for peer in self.workers.peers:
            peer.close()
        self._stop_being_current()

    def _stop_being_current(self) -> None:
        current_context.clear(self.rrefs)
        current_agent.clear(self)
        reentry.current_check.clear(self._check)

    def _disown(self) -> None:
        self.client.refusal = inherited
        Future._disown_all()
        self.pool.disown()
        self.reactor.disown()
        for peer in self.workers.peers:
            peer.gone = True  # so that no reply is written to the parent's loans


current_agent: Current[Agent] = Current()
