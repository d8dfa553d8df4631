"""torch's first names for RPC, which `zmqdist` offers at its top level."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from zmqdist.rpc import api, current
from zmqdist.rpc.options import RpcBackend, RpcBackendOptions

get_worker_id = api.get_worker_info


def init_model_parallel(
    self_name: str,
    backend: RpcBackend = RpcBackend.PROCESS_GROUP,
    self_rank: int = -1,
    init_method: str | None = None,
) -> None:
    """Start RPC over the default group. `init_method` may be the URL that the group used."""
    options = RpcBackendOptions(init_method=init_method or "env://")
    api.init_rpc(self_name, backend, self_rank, None, options)


def rpc(
    to: api.Worker,
    func: Callable[..., Any],
    args: api.Args = None,
    kwargs: api.Kwargs = None,
    async_call: bool = False,
) -> Any:
    return (api.rpc_async if async_call else api.rpc_sync)(to, func, args, kwargs)


def sync_rpc() -> None:
    """Wait until every worker has called this and no call is under way anywhere."""
    agent = current.require()
    api.refuse_in_handler()
    agent.quiet.wait(math.inf)


def join_rpc() -> None:
    """`sync_rpc`, then stop. Does nothing if RPC is not running."""
    if current.agent:
        api.shutdown()
