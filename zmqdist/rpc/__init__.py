"""Calls between the workers of one machine, as in `torch.distributed.rpc`.

The module can also be called: `zmqdist.rpc(to, func, args, kwargs, async_call=False)`.

Its layers, each of which imports only those below it:

legacy.py         the names from torch's first RPC release
api.py            the public functions
agent/            sends and serves calls
rref/             remote references
core/             workers, threads, futures and control messages
functions.py      the public `async_execution`
constants.py      the public defaults
"""

import importlib as _importlib
import sys as _sys
import types as _types

from zmqdist.base.futures import wait_all
from zmqdist.rpc import constants, functions
from zmqdist.rpc import legacy as _legacy
from zmqdist.rpc.api import _set_rpc_timeout as _set_rpc_timeout
from zmqdist.rpc.api import (
    get_rpc_timeout,
    get_worker_info,
    init_rpc,
    is_available,
    remote,
    rpc_async,
    rpc_sync,
    shutdown,
)
from zmqdist.rpc.core.future import Future
from zmqdist.rpc.core.options import RpcBackend as BackendType
from zmqdist.rpc.core.options import RpcBackendOptions
from zmqdist.rpc.core.workers import WorkerInfo
from zmqdist.rpc.rref.rref import RRef

PyRRef = RRef
TensorPipeRpcBackendOptions = RpcBackendOptions

__all__ = [
    "BackendType",
    "Future",
    "PyRRef",
    "RRef",
    "RpcBackendOptions",
    "TensorPipeRpcBackendOptions",
    "WorkerInfo",
    "constants",
    "functions",
    "get_rpc_timeout",
    "get_worker_info",
    "init_rpc",
    "is_available",
    "remote",
    "rpc_async",
    "rpc_sync",
    "shutdown",
    "wait_all",
]


class _CallableModule(_types.ModuleType):
    __call__ = staticmethod(_legacy.rpc)

    def __reduce__(self) -> tuple[object, tuple[str]]:
        """Closures that use the module get pickled, and cloudpickle knows only plain modules."""
        return _importlib.import_module, (__name__,)


_sys.modules[__name__].__class__ = _CallableModule
