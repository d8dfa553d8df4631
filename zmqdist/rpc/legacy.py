"""The names from torch's first RPC release, which `zmqdist` offers at its top level."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from zmqdist.rpc import api
from zmqdist.rpc.agent.agent import current_agent
from zmqdist.rpc.core.options import RpcBackend, RpcBackendOptions

get_worker_id = api.get_worker_info


def init_model_parallel(
    self_name: str,
    backend: RpcBackend = RpcBackend.PROCESS_GROUP,
    self_rank: int = -1,
    init_method: str | None = None,
) -> None:
    """Start RPC among the ranks of the default group. This is an early name for `init_rpc`.

    Args:
        self_name: This worker's name, which must be different on every worker.
        backend: Ignored, since there is one backend.
        self_rank: This worker's id; its rank in the default group unless given.
        init_method: Where the workers meet. It may be the URL that the group used.
    """
    options = RpcBackendOptions(init_method=init_method or "env://")
    api.init_rpc(self_name, backend, self_rank, None, options)


def rpc(
    to: api.Worker,
    func: Callable[..., Any],
    args: api.Args = None,
    kwargs: api.Kwargs = None,
    async_call: bool = False,
) -> Any:
    """Run a function on a worker. This is what calling the module `zmqdist.rpc` does.

    Args:
        to: The worker's name, id or `WorkerInfo`. It may be this worker.
        func: The function to run there. A closure or a lambda travels by value.
        args: Its positional arguments, as a tuple. They are copied before this call returns.
        kwargs: Its keyword arguments.
        async_call: Behave as `rpc_async`, and not as `rpc_sync`.

    Returns:
        The function's result, or with `async_call` a future for it.
    """
    return (api.rpc_async if async_call else api.rpc_sync)(to, func, args, kwargs)


def sync_rpc() -> None:
    """Wait until every worker has called this and no RPC is under way anywhere.

    Raises:
        RuntimeError: RPC is not running, or a handler made this call.
    """
    agent = current_agent.require()
    api.refuse_inside_a_call(agent)
    agent.termination.wait(math.inf)


def join_rpc() -> None:
    """Wait as `sync_rpc` does, and then stop this worker. Does nothing if RPC is not running."""
    if current_agent.value:
        api.shutdown()
