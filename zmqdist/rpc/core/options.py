"""An agent's settings."""

import enum
import operator

from zmqdist.base.units import Timeout, to_seconds
from zmqdist.rpc.constants import (
    DEFAULT_INIT_METHOD,
    DEFAULT_NUM_WORKER_THREADS,
    DEFAULT_RPC_TIMEOUT_SEC,
)


class RpcBackend(enum.Enum):
    """Accepted for scripts written for torch. There is one backend, whichever is named."""

    PROCESS_GROUP = "process_group"
    TENSORPIPE = "tensorpipe"


class RpcBackendOptions:
    """A worker's settings, for `init_rpc`. `TensorPipeRpcBackendOptions` is another name for it.

    Args:
        num_worker_threads: How many incoming calls run at once, not counting those that are waiting
            for another RPC.
        rpc_timeout: Seconds or a `timedelta`, for calls that give no timeout; 0 for no limit.
        init_method: Where the workers meet, as for `init_process_group`.
        _transports: Ignored; accepted for programs written for torch.
        _channels: Ignored; accepted for programs written for torch.

    Raises:
        ValueError: There are no threads, or the timeout is negative.
    """

    def __init__(
        self,
        num_worker_threads: int = DEFAULT_NUM_WORKER_THREADS,
        rpc_timeout: Timeout = DEFAULT_RPC_TIMEOUT_SEC,
        init_method: str = DEFAULT_INIT_METHOD,
        *,
        _transports: object = None,
        _channels: object = None,
    ) -> None:
        self.num_worker_threads = num_worker_threads
        self.rpc_timeout = rpc_timeout
        self.init_method = init_method
        self._check()

    def _check(self) -> None:
        to_seconds(self.rpc_timeout, "rpc_timeout")
        if operator.index(self.num_worker_threads) < 1:
            raise ValueError(
                f"num_worker_threads must be at least 1, not {self.num_worker_threads}"
            )


def check_backend(backend: object) -> None:
    name = str(getattr(backend, "name", backend)).strip().upper()
    if backend is not None and name not in (*RpcBackend.__members__, "ZMQDIST"):
        raise ValueError(f"backend must be None or an RpcBackend, not {backend!r}")
