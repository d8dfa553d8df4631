"""The backward pass across workers.

The worker that calls `backward` directs it, in steps. Each step hands the deepest crossings their
gradients. Only a deeper crossing could have added to those, so a crossing is passed once however
many paths meet there. The crossings of one step run together.

In the last step, every worker also accumulates what the pass has gathered for its leaves. They must
do that at the same time, since a leaf's hook may wait for another worker, as those of DDP do.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from zmqdist.autograd.graph import Gradients, Start
from zmqdist.autograd.leaves import Totals, add_up
from zmqdist.base.error_classes import also_as
from zmqdist.base.futures import wait_all
from zmqdist.rpc.agent.agent import Agent, current_agent
from zmqdist.rpc.core.scope import current_scope
from zmqdist.rpc.rref.table import Id

Answer = tuple[Gradients, bool]
"""From a worker: gradients for further crossings, and whether it has some left to accumulate."""


def backward(context_id: int, roots: Sequence[torch.Tensor], retain_graph: bool = False) -> None:
    """Compute gradients across all the workers that took part in a forward pass.

    They are added to the context on each leaf's own worker, and not to the leaf's `grad`. A leaf's
    hooks run once, with its whole gradient, so `DistributedDataParallel` averages them as usual.

    Args:
        context_id: The id that `autograd.context()` gave.
        roots: A list of scalar tensors to differentiate, usually just the loss.
        retain_graph: Ignored, since the graph lasts as long as the context.

    Raises:
        RuntimeError: A root is not a scalar that requires a gradient, the context has been left,
            or the pass raised on some worker. Such an error is also of the class that was raised.
    """
    _check(roots)
    agent = current_agent.require()
    token = current_scope.set(None)  # the calls below are no part of the forward pass
    try:
        _direct(agent, context_id, roots)
    except Exception as error:
        raise also_as(RuntimeError, error) from error.__cause__
    finally:
        current_scope.reset(token)


def _check(roots: Sequence[torch.Tensor]) -> None:
    if not isinstance(roots, list | tuple) or not all(isinstance(r, torch.Tensor) for r in roots):
        raise TypeError("roots must be a list of tensors")
    if not roots:
        raise RuntimeError("backward needs at least one root")
    for root in roots:
        if not root.requires_grad:
            raise RuntimeError("a root does not have requires_grad set")
        if root.numel() != 1:
            raise RuntimeError(f"a root must be a scalar, but has the shape {list(root.shape)}")


def _direct(agent: Agent, context_id: int, roots: Sequence[torch.Tensor]) -> None:
    part, pass_id = agent.scopes.find(context_id), agent.rrefs.table.new_id()
    totals = part.totals[pass_id] = Totals()
    try:
        starts, ones = [Start.at(root) for root in roots], map(torch.ones_like, roots)
        pending = part.graph.descend(starts, ones, totals)
        to_accumulate, is_last = {agent.workers.me.rank}, False
        while not is_last:
            depth = max(pending)[0] if pending else 1
            is_last = depth == 1
            shares: dict[int, Gradients] = {rank: {} for rank in to_accumulate if is_last}
            for crossing in [each for each in pending if each[0] == depth]:
                shares.setdefault(crossing[1], {})[crossing] = pending.pop(crossing)
            for rank, (found, has_totals) in _step(agent, shares, context_id, pass_id, is_last):
                add_up(pending, found.items())
                if has_totals:
                    to_accumulate.add(rank)
    finally:
        part.totals.pop(pass_id, None)


def _step(agent: Agent, shares: dict[int, Gradients], *args: Any) -> list[tuple[int, Answer]]:
    """Run `_continue_at` on each worker with its share, all at once. Returns the ranks' answers."""
    client, peers, me = agent.client, agent.workers.peers, agent.workers.me.rank
    calls: dict[int, Any] = {
        rank: (peers[rank], _continue_at, (share, *args), {}, client.seconds_for(-1))
        for rank, share in shares.items()
        if rank != me
    }
    if len(shares) == len(calls) == 1:
        return [(rank, client.call_sync(*call)) for rank, call in calls.items()]
    futures = [client.call_async(*call) for call in calls.values()]
    own = [(me, _continue_at(shares[me], *args))] if me in shares else []
    return own + list(zip(calls, wait_all(futures), strict=True))


def _continue_at(gradients: Gradients, context_id: int, pass_id: Id, is_last: bool) -> Answer:
    part = current_agent.require().scopes.find(context_id)
    graph, totals = part.graph, part.totals.pop(pass_id, None) or Totals()
    found = graph.descend(graph.starts_of(gradients), gradients.values(), totals)
    gradients.clear()  # an accumulator copies a gradient that anything else refers to
    if is_last:
        totals.accumulate_into(part.gradients)
    elif not totals.is_empty():
        part.totals[pass_id] = totals
    return found, pass_id in part.totals
