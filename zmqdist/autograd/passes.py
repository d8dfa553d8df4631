"""The backward pass across workers.

The worker that calls `backward` directs it. It first asks which crossings lead to which. Then it
hands each crossing its gradient only when everything downstream has been added up, so a crossing
is passed once however many paths meet there. Crossings that are ready together run together.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from zmqdist.autograd.contexts import Context, Crossing, find
from zmqdist.base.futures import wait_all
from zmqdist.rpc.core.scope import current_scope

Gradients = dict[Crossing, torch.Tensor]


def backward(context_id: int, roots: Sequence[torch.Tensor], retain_graph: bool = False) -> None:
    """Compute gradients across all the workers that took part in a forward pass.

    They are added to the context on each leaf's own worker, and not to the leaf's `grad`.

    Args:
        context_id: The id that `autograd.context()` gave.
        roots: A list of scalar tensors to differentiate, usually just the loss.
        retain_graph: Ignored, since the graph lasts as long as the context.

    Raises:
        RuntimeError: A root is not a scalar that requires a gradient, or the context has been left.
    """
    part = find(context_id)
    edges = [get_gradient_edge(root) for root in _checked(roots)]
    token = current_scope.set(None)  # the calls below are no part of the forward pass
    try:
        sources = _trace_sources(part, _crossings_behind(part, edges))
        waiting = Counter(source for each in sources.values() for source in each)
        gradients = _descend(part, edges, [torch.ones_like(root) for root in roots])
        ready = [crossing for crossing in sources if not waiting[crossing]]
        while ready:
            due = {crossing: gradients.pop(crossing) for crossing in ready if crossing in gradients}
            for found in _ask(part, _continue_at, due):
                _add(gradients, found.items())
            passed = [source for crossing in ready for source in sources[crossing]]
            waiting.subtract(passed)
            ready = [source for source in dict.fromkeys(passed) if not waiting[source]]
    finally:
        current_scope.reset(token)


def _checked(roots: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    if not isinstance(roots, list | tuple) or not all(isinstance(r, torch.Tensor) for r in roots):
        raise TypeError("roots must be a list of tensors")
    if not roots:
        raise RuntimeError("backward needs at least one root")
    for root in roots:
        if not root.requires_grad:
            raise RuntimeError("a root does not have requires_grad set")
        if root.numel() != 1:
            raise RuntimeError(f"a root must be a scalar, but has the shape {list(root.shape)}")
    return roots


def _trace_sources(part: Context, frontier: list[Crossing]) -> dict[Crossing, list[Crossing]]:
    """For every crossing that the pass can reach, the crossings that it was computed from."""
    sources: dict[Crossing, list[Crossing]] = {}
    while frontier:
        found = _ask(part, _sources_of, dict.fromkeys(frontier))
        news = {crossing: behind for answer in found for crossing, behind in answer.items()}
        sources |= news
        frontier = [
            source for behind in news.values() for source in behind if source not in sources
        ]
    return sources


def _ask(part: Context, function: Callable[..., Any], items: dict[Crossing, Any]) -> list[Any]:
    """Call `function` on each worker with the items for its crossings."""
    client, workers = part.agent.client, part.agent.workers
    shares: defaultdict[int, dict[Crossing, Any]] = defaultdict(dict)
    for crossing, item in items.items():
        shares[crossing[0]][crossing] = item
    own = shares.pop(workers.me.rank, None)
    seconds = client.seconds_for(-1)
    futures = [
        client.call_async(workers.peers[rank], function, (part.id, share), {}, seconds)
        for rank, share in shares.items()
    ]
    return ([function(part.id, own)] if own else []) + wait_all(futures)


def _sources_of(context_id: int, crossings: Iterable[Crossing]) -> dict[Crossing, list[Crossing]]:
    part = find(context_id)
    return {each: _crossings_behind(part, [part.sent[each[1]]]) for each in crossings}


def _continue_at(context_id: int, gradients: Gradients) -> Gradients:
    part = find(context_id)
    return _descend(part, [part.sent[number] for _, number in gradients], list(gradients.values()))


def _leaves_behind(edges: Sequence[GradientEdge]) -> list[torch.Tensor]:
    stack: list[Any] = list(dict.fromkeys(edge.node for edge in edges))
    seen, leaves = set(stack), []
    while stack:
        node = stack.pop()
        if node.name() == "torch::autograd::AccumulateGrad":
            leaves.append(node.variable)
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                stack.append(earlier)
    return leaves


def _crossings_behind(part: Context, edges: Sequence[GradientEdge]) -> list[Crossing]:
    leaves = _leaves_behind(edges)
    if any("_came_by_rpc" in vars(leaf) and leaf not in part.received for leaf in leaves):
        raise RuntimeError(
            f"the graph on {part.agent.workers.me} holds a tensor that came by RPC in another "
            "autograd context; detach() it, or fetch it again in this one"
        )
    return [part.received[leaf] for leaf in leaves if leaf in part.received]


def _descend(part: Context, edges: list[GradientEdge], starts: list[torch.Tensor]) -> Gradients:
    """Run torch's autograd down to the leaves. Keep this worker's gradients; return the others'."""
    leaves = [leaf for leaf in _leaves_behind(edges) if leaf.requires_grad]
    if not leaves:
        return {}
    found = torch.autograd.grad(edges, leaves, starts, retain_graph=True, allow_unused=True)
    reached = [(leaf, g) for leaf, g in zip(leaves, found, strict=True) if g is not None]
    # Copies, since torch may return one tensor for two leaves, or an expanded view.
    own = [(leaf, gradient.clone()) for leaf, gradient in reached if leaf not in part.received]
    with part.lock:
        _add(part.gradients, own)
    return {part.received[leaf]: gradient for leaf, gradient in reached if leaf in part.received}


def _add(totals: dict[Any, torch.Tensor], more: Iterable[tuple[Any, torch.Tensor]]) -> None:
    for key, gradient in more:
        if key not in totals:
            totals[key] = gradient
        else:  # torch adds a sparse tensor to a dense one, but not the other way round
            totals[key] = (
                gradient + totals[key] if totals[key].is_sparse else totals[key] + gradient
            )
