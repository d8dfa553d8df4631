"""One worker's part of a context's graph, and the places where it crosses to other workers.

A tensor that requires a gradient leaves as a *crossing*. The sender keeps its place in the graph,
and the receiver gets a new leaf that remembers the crossing.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from zmqdist.autograd.leaves import Totals, add_up, gradients_without_hooks
from zmqdist.private.torch import ACCUMULATOR, DDP_OUTPUT

Crossing = tuple[int, int, int]
"""Its depth, the rank that sent the tensor, and the tensor's number there.

The depth is 1 if the tensor was computed from no other crossing, and otherwise one more than that
of the deepest crossing that it was computed from.
"""
Gradients = dict[Crossing, torch.Tensor]

_CAME_BY_RPC = "_came_by_rpc"


class Start(NamedTuple):
    """A place from which a backward pass can descend, and what it will reach on this worker."""

    edge: GradientEdge
    owner: Any
    """Keeps a leaf's accumulator alive from C++. While only Python refers to an accumulator, torch
    2.13 takes the GIL under the leaf's lock, which deadlocks with a thread in `Function.apply`.
    That leaves only the instant in which the accumulator is freed; see docs/rpc.md."""
    leaves: list[torch.Tensor]
    ddp_outputs: list[Any]

    @classmethod
    def at(cls, tensor: torch.Tensor) -> Start:
        """Record the graph as it is now, whatever is done to the tensor in place later."""
        start = cls(*_edge_of(tensor), [], [])
        stack: list[Any] = [start.edge.node] if start.edge.node else []
        seen = {None, *stack}
        while stack:
            node = stack.pop()
            if type(node) is ACCUMULATOR:
                start.leaves.append(node.variable)
                continue
            if type(node) is DDP_OUTPUT:
                start.ddp_outputs.append(node)
            for earlier, _ in node.next_functions:
                if earlier not in seen:
                    seen.add(earlier)
                    stack.append(earlier)
        return start


def _edge_of(tensor: torch.Tensor) -> tuple[GradientEdge, Any]:
    """The tensor's place in the graph and, for a leaf, a new node that refers to that place."""
    if tensor.grad_fn:
        return get_gradient_edge(tensor), None
    with torch.enable_grad():  # a sparse tensor has no views
        alias = tensor.view_as(tensor) if tensor.layout is torch.strided else tensor.clone()
    owner: Any = alias.grad_fn
    return GradientEdge(*owner.next_functions[0]), owner


class LocalGraph:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._numbers = itertools.count()
        self._sent: dict[int, Start] = {}
        self._received: dict[torch.Tensor, Crossing] = {}

    def send(self, tensor: torch.Tensor) -> Crossing:
        start, received = Start.at(tensor), self._received
        depth = 1 + max((received[leaf][0] for leaf in start.leaves if leaf in received), default=0)
        number = next(self._numbers)
        self._sent[number] = start
        return depth, self._rank, number

    def receive(self, leaf: torch.Tensor, crossing: Crossing) -> None:
        self._received[leaf] = crossing

    def starts_of(self, crossings: Iterable[Crossing]) -> list[Start]:
        return [self._sent[number] for _, _, number in crossings]

    def descend(
        self, starts: Sequence[Start], gradients: Iterable[torch.Tensor], totals: Totals
    ) -> Gradients:
        """Run torch's autograd down to the leaves.

        The gradients of this worker's own leaves are added to `totals`. Those that belong to other
        workers are returned.
        """
        received, reached, edges, incoming = self._received, [], [], []
        leaves: dict[torch.Tensor, None] = {}
        for start, gradient in zip(starts, gradients, strict=True):
            if not start.edge.node:  # a view that was made under `no_grad`
                continue
            totals.expect_ddp(start.ddp_outputs)
            if type(start.edge.node) is ACCUMULATOR and start.leaves[0] not in received:
                reached.append((start.leaves[0], gradient))  # a leaf that was sent as it is
            else:
                edges.append(start.edge)
                incoming.append(gradient)
                leaves.update((leaf, None) for leaf in start.leaves if leaf.requires_grad)
        own = [leaf for leaf in leaves if leaf not in received]
        if any(_CAME_BY_RPC in vars(leaf) for leaf in own):
            raise RuntimeError(
                f"the graph on rank {self._rank} holds a tensor that came by RPC in another "
                "autograd context; detach() it, or fetch it again in this one"
            )
        if leaves:
            reached += gradients_without_hooks(edges, incoming, list(leaves), own)
        add_up(totals.gradients, [pair for pair in reached if pair[0] not in received])
        return {received[leaf]: _filled(g) for leaf, g in reached if leaf in received}


def _filled(gradient: torch.Tensor) -> torch.Tensor:
    """The gradient of a sum is one number, expanded. Torch copies that faster than pickling."""
    is_expanded = gradient.layout is torch.strided and 0 in gradient.stride()
    return gradient.contiguous() if is_expanded else gradient


def as_intermediate(leaf: torch.Tensor) -> torch.Tensor:
    """What a receiver gets in place of a crossing's leaf, which could not be changed in place."""
    vars(leaf)[_CAME_BY_RPC] = True
    with torch.enable_grad():
        return leaf.clone()
