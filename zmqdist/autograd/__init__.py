"""Gradients that flow back through RPC, computed by torch's own autograd on each worker.

contexts.py  a context's part on each worker: how it is opened, and freed everywhere
passes.py    directs the backward pass from worker to worker
graph.py     one worker's part of the graph, and where it crosses to other workers
leaves.py    hands gradients to leaves, and runs their hooks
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
