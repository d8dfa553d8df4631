"""Gradients that flow back through RPC, computed by torch's own autograd on each worker.

contexts.py  records where the graph crosses between workers, and holds the gradients
passes.py    the backward pass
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
