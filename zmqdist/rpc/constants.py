"""The defaults of RPC, under the names that `torch.distributed.rpc.constants` gives them."""

DEFAULT_INIT_METHOD = "env://"
DEFAULT_NUM_WORKER_THREADS = 16
DEFAULT_RPC_TIMEOUT_SEC = 60.0
DEFAULT_SHUTDOWN_TIMEOUT = 0
UNSET_RPC_TIMEOUT = -1
"""As a call's timeout, this stands for the `rpc_timeout` option."""
