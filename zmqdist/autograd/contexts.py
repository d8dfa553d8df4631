"""A context: the graph of a forward pass, and the gradients gathered so far.

Each worker has its own part of a context, which it makes when the first call inside that context
arrives.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from zmqdist.autograd.graph import Crossing, LocalGraph, as_intermediate
from zmqdist.autograd.leaves import Totals
from zmqdist.autograd.passes import backward
from zmqdist.base.futures import Future
from zmqdist.rpc.agent.agent import Agent, current_agent
from zmqdist.rpc.core import reentry
from zmqdist.rpc.core.future import Future as RpcFuture
from zmqdist.rpc.core.scope import CloseScope, current_scope
from zmqdist.rpc.rref.table import Id

_RANK_SHIFT = 48


class Context:
    def __init__(self, agent: Agent, id: int) -> None:
        self.agent, self.id, self.creator = agent, id, id >> _RANK_SHIFT
        self.closed = False
        self.graph = LocalGraph(agent.workers.me.rank)
        self.totals: dict[Id, Totals] = {}
        """For each backward pass that is under way."""
        self.gradients: dict[torch.Tensor, torch.Tensor] = {}
        self._callees: set[int] = set()
        self._open_calls = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _part_of, (self.id,)

    def reduce_tensor(self, tensor: torch.Tensor) -> tuple[Any, ...] | None:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not torch.is_grad_enabled():
            return None
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        return _arrive, (self.id, self.graph.send(tensor), tensor.detach(), is_parameter)

    def backward(self, root: torch.Tensor) -> None:
        backward(self.id, [root])

    def call_begins(self, worker: int) -> None:
        with reentry.lock:
            self._callees.add(worker)
            self._open_calls += 1

    def call_ends(self) -> None:
        with reentry.lock:
            self._open_calls -= 1
            due = self.closed and not self._open_calls
        if due:
            self._close_callees()

    def close(self) -> Future[None] | None:
        """Free this part, and then those of the workers that it has called.

        If calls are still open, the callees are told only after the last one has ended. A late call
        would otherwise make its callee's part again.
        """
        with reentry.lock:
            self.closed = True
            self.agent.scopes.pop(self.id, None)
            parts = self.graph, self.totals, self.gradients
            self.graph, self.totals, self.gradients = LocalGraph(self.agent.workers.me.rank), {}, {}
            due = not self._open_calls
        del parts
        return self._close_callees() if due else None

    def _close_callees(self) -> Future[None]:
        with reentry.lock:
            callees, self._callees = self._callees, set()
        done: RpcFuture[None] = RpcFuture()

        def after_callees(all_answered: bool) -> None:
            if all_answered:
                done._try_complete(None, None)
            else:  # a callee has died, and only it knew which workers it had called
                everybody = range(len(self.agent.workers.peers))
                self._close_on(everybody, lambda _: done._try_complete(None, None))

        self._close_on(callees, after_callees)
        return done

    def _close_on(self, ranks: Iterable[int], then: Callable[[bool], None]) -> None:
        """Close the parts on these workers, and then call `then` with whether all have answered."""
        client, peers, closings = self.agent.client, self.agent.workers.peers, []
        with contextlib.suppress(RuntimeError):  # RPC has been shut down, which frees everything
            closings = [client.send_control(peers[rank], CloseScope(self.id)) for rank in ranks]
        _when_done(closings, then)


def _when_done(
    futures: list[RpcFuture[Any]], then: Callable[[bool], None], ok: bool = True
) -> None:
    while futures and futures[-1].done():
        ok &= futures.pop()._error is None
    if futures:
        futures[-1].add_done_callback(lambda _: _when_done(futures, then, ok))
    else:
        then(ok)


def _part_of(id: int) -> Context:
    agent = current_agent.require()
    part: Context = agent.scopes.get(id) or agent.scopes.setdefault(id, Context(agent, id))
    if agent.workers.peers[part.creator].gone:  # so nobody will ever close it
        part.closed = True
        agent.scopes.pop(id, None)
    return part


def _arrive(id: int, crossing: Crossing, data: torch.Tensor, is_parameter: bool) -> torch.Tensor:
    leaf = torch.nn.Parameter(data) if is_parameter else data.requires_grad_()
    part = current_agent.require().scopes.get(id)
    if part:
        part.graph.receive(leaf, crossing)
    # A parameter stays a leaf, since it may be kept and trained here in later contexts.
    return leaf if is_parameter else as_intermediate(leaf)


@contextlib.contextmanager
def context() -> Iterator[int]:
    """Record the RPCs of a forward pass, so that `backward` can follow them. Use it in `with`.

    Leaving the block frees the context, and its gradients, on every worker.

    Returns:
        A context manager that gives the context's id.

    Raises:
        RuntimeError: RPC is not running, or this thread is inside a context already.

    Example:
        >>> weight = torch.ones(2, requires_grad=True)
        >>> with autograd.context() as context_id:
        ...     loss = rpc.rpc_sync("worker1", torch.mul, (weight, 3)).sum()
        ...     autograd.backward(context_id, [loss])
        ...     autograd.get_gradients(context_id)[weight]
        tensor([3., 3.])
    """
    agent = current_agent.require()
    agent.client.refuse_if_stopped()
    outer = current_scope.get()
    if outer and not outer.closed:
        raise RuntimeError("this thread is inside an autograd context already")
    part = _part_of(agent.workers.me.rank << _RANK_SHIFT | agent.rrefs.table.new_id()[1])
    token = current_scope.set(part)
    try:
        yield part.id
    finally:
        current_scope.reset(token)
        closed = part.close()
    if closed:
        closed._await(agent.client.seconds_for(-1))


def get_gradients(context_id: int) -> dict[torch.Tensor, torch.Tensor]:
    """Find the gradients that `backward` has computed for this worker's tensors.

    Args:
        context_id: The id that `autograd.context()` gave.

    Returns:
        A dict from each leaf tensor that the pass reached to its gradient.

    Raises:
        RuntimeError: The context has been left, or has never reached this worker.
    """
    return dict(current_agent.require().scopes.find(context_id).gradients)
