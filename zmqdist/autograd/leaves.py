"""Hands a pass's gradients to this worker's leaves, so that their hooks run as in one process.

A leaf may be reached several times in one pass, but its hooks must run once, on the whole gradient.
So the parts are first added up without running any hook. When the pass ends, the totals go through
torch's own gradient accumulators. Those write to `grad`, which is also where the hooks of
`DistributedDataParallel` read and write, so for that time `grad` holds the context's gradient.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from zmqdist.private.torch import hooks_of, run_backward, take_over_ddp


def _run_engine(
    roots: Iterable[Tensor | GradientEdge],
    gradients: Iterable[Tensor],
    wanted: Sequence[Tensor] = (),
) -> Any:
    """`autograd.grad` for the `wanted` leaves, keeping the graph, or with none `backward`."""
    keep_graph, create_graph = bool(wanted), False
    return run_backward(
        tuple(roots),
        tuple(gradients),
        keep_graph,
        create_graph,
        tuple(wanted),
        allow_unreachable=True,
        accumulate_grad=not wanted,
    )


class Totals:
    """What one pass has gathered for the leaves of this worker."""

    def __init__(self) -> None:
        self.gradients: dict[Tensor, Tensor] = {}
        self._ddp_parameters: dict[Tensor, None] = {}
        self._ddp_callbacks: list[Callable[[], object]] = []

    def is_empty(self) -> bool:
        return not (self.gradients or self._ddp_parameters)

    def expect_ddp(self, outputs: Iterable[Any]) -> None:
        """Call this before descending through the nodes that DDP puts after a module's output.

        With `find_unused_parameters`, DDP writes gradients for parameters that this pass does not
        reach. With `static_graph`, it must not average gradients before they are accumulated.
        """
        for ddp, callback in map(take_over_ddp, outputs):
            if ddp:
                self._ddp_parameters.update((p, None) for p in ddp.parameters() if p.requires_grad)
            if callback:
                self._ddp_callbacks.append(callback)

    def accumulate_into(self, context_gradients: dict[Tensor, Tensor]) -> None:
        reached = [leaf for leaf in self.gradients if leaf.requires_grad]
        if not reached:
            return
        handed_over = [self.gradients.pop(leaf) for leaf in reached]
        leaves = list(dict.fromkeys(reached) | self._ddp_parameters)
        with grads_replaced(leaves, context_gradients):
            for leaf in leaves if context_gradients else ():
                if leaf.grad is not None:  # torch adds in place, and the user may have kept it
                    leaf.grad = leaf.grad.clone()
            with torch.enable_grad():
                root = _Delivery.apply(handed_over, *reached)  # type: ignore[no-untyped-call]
            _run_engine([root], [root])
            for callback in self._ddp_callbacks:
                callback()
            for leaf in leaves:
                if leaf.grad is None:
                    context_gradients.pop(leaf, None)
                else:
                    context_gradients[leaf] = leaf.grad


class _Delivery(torch.autograd.Function):
    """Gives up the only reference to each gradient, so that its accumulator need not copy it."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *leaves: Tensor) -> Tensor:
        ctx.gradients = gradients
        return torch.empty(0)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        gradients = (None, *ctx.gradients)
        ctx.gradients.clear()
        return gradients


def add_up(totals: dict[Any, Tensor], more: Iterable[tuple[Any, Tensor]]) -> None:
    for key, gradient in more:
        total = totals.get(key)
        if total is None:
            totals[key] = gradient
        else:  # torch adds a sparse tensor to a dense one, but not the other way round
            totals[key] = gradient + total if total.is_sparse else total + gradient


# Computing gradients without running the leaves' hooks


class _ThisThread(threading.local):
    skips_hooks = False


_this_thread = _ThisThread()


class _SkippableHook:
    """Takes the place of a hook from `Tensor.register_hook`, which `autograd.grad` would run."""

    def __init__(self, hook: Callable[[Tensor], Tensor | None]) -> None:
        self._hook = hook

    def __call__(self, gradient: Tensor) -> Tensor | None:
        return None if _this_thread.skips_hooks else self._hook(gradient)


def gradients_without_hooks(
    edges: Sequence[GradientEdge],
    incoming: Sequence[Tensor],
    leaves: Sequence[Tensor],
    hooks_later: Iterable[Tensor],
) -> list[tuple[Tensor, Tensor]]:
    """The leaves that get a gradient, each with it. Those in `hooks_later` run no hook."""
    for leaf in hooks_later:
        hooks = hooks_of(leaf) or {}
        for key, hook in list(hooks.items()):
            if not isinstance(hook, _SkippableHook):
                hooks[key] = _SkippableHook(hook)
    before, _this_thread.skips_hooks = _this_thread.skips_hooks, True
    try:
        found = _run_engine(edges, incoming, leaves)
    finally:
        _this_thread.skips_hooks = before
    return [(leaf, g) for leaf, g in zip(leaves, found, strict=True) if g is not None]


# Lending `grad` to one context at a time

_released = threading.Condition()
_holders: dict[Tensor, int] = {}
"""The leaves whose `grad` has been replaced, and the thread that has replaced it."""


def _forget_holders_in_child() -> None:
    """The threads that would release their leaves, or the lock, have stayed with the parent."""
    global _released
    _released = threading.Condition()
    _holders.clear()


os.register_at_fork(after_in_child=_forget_holders_in_child)


@contextlib.contextmanager
def grads_replaced(leaves: Sequence[Tensor], gradients: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """For a `with` block, set each leaf's `grad` to its entry in `gradients`, or to None.

    This waits for other threads only if they use some of the same leaves. One lock for all leaves
    could deadlock, since DDP waits for other workers inside the block.
    """
    me = threading.get_ident()
    claimed: list[Tensor] = []
    before: list[Tensor | None] = []
    try:
        with _released:
            _released.wait_for(lambda: all(_holders.get(leaf, me) == me for leaf in leaves))
            claimed = [leaf for leaf in leaves if leaf not in _holders]
            _holders.update(dict.fromkeys(claimed, me))
        before = [leaf.grad for leaf in leaves]
        for leaf in leaves:
            leaf.grad = gradients.get(leaf)
        yield
    finally:
        try:
            for leaf, gradient in zip(leaves, before, strict=False):
                leaf.grad = gradient
        finally:
            with _released:
                for leaf in claimed:
                    _holders.pop(leaf, None)
                _released.notify_all()
