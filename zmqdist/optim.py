"""An optimizer for parameters that live on several workers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from zmqdist import autograd, rpc
from zmqdist.rpc import current

__all__ = ["DistributedOptimizer"]


class DistributedOptimizer:
    """Makes one `optimizer_class` on each worker that owns some of the parameters::

        optimizer = DistributedOptimizer(torch.optim.SGD, parameter_rrefs, lr=0.1)
        with autograd.context() as context_id:
            autograd.backward(context_id, [loss()])
            optimizer.step(context_id)

    On each worker, one step runs at a time.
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
        """Update every parameter with its gradient in that context, and wait until all are done."""
        autograd.get_gradients(context_id)  # raises unless the context is open
        rpc.wait_all(
            rpc.rpc_async(each.owner(), _step, (each, context_id)) for each in self._optimizers
        )


def _make(
    optimizer_class: Callable[..., Any], rrefs: list[rpc.RRef[Any]], args: Any, kwargs: Any
) -> rpc.RRef[Any]:
    return rpc.RRef(optimizer_class([rref.local_value() for rref in rrefs], *args, **kwargs))


def _step(rref: rpc.RRef[Any], context_id: int) -> None:
    agent, optimizer = current.require(), rref.local_value()
    part = agent.scopes.get(context_id)  # there is none if the forward pass did not come here
    gradients = part.gradients if part else {}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    with agent.stepping:
        before = [parameter.grad for parameter in parameters]
        try:
            for parameter in parameters:
                parameter.grad = gradients.get(parameter)
            optimizer.step()
        finally:
            for parameter, gradient in zip(parameters, before, strict=True):
                parameter.grad = gradient
