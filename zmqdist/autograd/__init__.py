"""Gradients that flow back through RPC, on torch's own autograd::

with autograd.context() as context_id:
    loss = rpc.rpc_sync("worker1", torch.add, (a, b)).sum()
    autograd.backward(context_id, [loss])
    autograd.get_gradients(context_id)[a]
"""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as _error:
    raise ImportError(
        "zmqdist.autograd and zmqdist.optim need torch: pip install torch"
    ) from _error

from zmqdist.autograd.contexts import context, get_gradients
from zmqdist.autograd.passes import backward

__all__ = ["backward", "context", "get_gradients"]
