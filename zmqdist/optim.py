"""An optimizer for parameters that live on several workers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from zmqdist import autograd, rpc
from zmqdist.autograd.leaves import grads_replaced
from zmqdist.rpc.agent.agent import current_agent

__all__ = ["DistributedOptimizer"]


class DistributedOptimizer:
    """An optimizer for parameters that live on several workers.

    It makes one ordinary optimizer on each worker that owns some of them. On each worker, one step
    runs at a time.

    Args:
        optimizer_class: A torch optimizer, such as `torch.optim.SGD`.
        params_rref: An `RRef` to each parameter.
        *args: Further arguments for `optimizer_class`.
        **kwargs: Its keyword arguments, such as `lr`.

    Raises:
        ValueError: There are no parameters.

    Example:
        >>> weight = rpc.remote("worker1", torch.ones, (2,), {"requires_grad": True})
        >>> optimizer = dist.optim.DistributedOptimizer(torch.optim.SGD, [weight], lr=0.5)
        >>> with autograd.context() as context_id:
        ...     autograd.backward(context_id, [weight.to_here().sum()])
        ...     optimizer.step(context_id)
        >>> weight.to_here().tolist()
        [0.5, 0.5]
    """

    def __init__(
        self,
        optimizer_class: Callable[..., Any],
        params_rref: Iterable[rpc.RRef[Any]],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        by_owner: defaultdict[rpc.WorkerInfo, list[rpc.RRef[Any]]] = defaultdict(list)
        for rref in params_rref:
            if not isinstance(rref, rpc.RRef):
                raise TypeError(f"params_rref must hold RRefs, not {type(rref).__name__}")
            by_owner[rref.owner()].append(rref)
        if not by_owner:
            raise ValueError("params_rref is empty")
        self._optimizers = rpc.wait_all(
            rpc.rpc_async(owner, _make, (optimizer_class, rrefs, args, kwargs))
            for owner, rrefs in by_owner.items()
        )

    def step(self, context_id: int) -> None:
        """Update every parameter with its gradient, and wait until all the workers are done.

        Args:
            context_id: The autograd context that holds the gradients.

        Raises:
            RuntimeError: The context has been left.
        """
        autograd.get_gradients(context_id)  # raises unless the context is open
        rpc.wait_all(
            rpc.rpc_async(each.owner(), _step, (each, context_id)) for each in self._optimizers
        )


def _make(
    optimizer_class: Callable[..., Any], rrefs: list[rpc.RRef[Any]], args: Any, kwargs: Any
) -> rpc.RRef[Any]:
    return rpc.RRef(optimizer_class([rref.local_value() for rref in rrefs], *args, **kwargs))


def _step(rref: rpc.RRef[Any], context_id: int) -> None:
    agent, optimizer = current_agent.require(), rref.local_value()
    part = agent.scopes.get(context_id)  # there is none if the forward pass did not come here
    gradients = part.gradients if part else {}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    with agent.optimizer_lock, grads_replaced(parameters, gradients):
        optimizer.step()
