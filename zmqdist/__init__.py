"""`torch.distributed` for one machine: `import zmqdist as dist`.

Names load on first use, so that the launcher starts its ranks without waiting for numpy.
__init__.pyi lists the same names for type checkers.
"""

import importlib as _importlib

from zmqdist.host import shadowing as _shadowing

__version__ = "0.2.0"

_NAMES_BY_MODULE = {
    "errors": (
        "DistBackendError DistError DistNetworkError DistStoreError DistTimeoutError "
        "MismatchError PeerFailedError ProcessFailedError QueueEmptyError"
    ),
    "store.base": "Store",
    "store.client": "TCPStore ZmqStore",
    "store.file": "FileStore",
    "store.hash": "HashStore",
    "store.prefix": "PrefixStore",
    "transports.reduce_op": "ReduceOp",
    "process_group.group": "ProcessGroup ProcessGroupGloo",
    "process_group.work": "Work",
    "api.groups": (
        "GroupMember destroy_process_group get_backend get_global_rank get_group_rank "
        "get_process_group_ranks get_rank get_world_size group init_process_group "
        "is_available is_initialized transport_stats"
    ),
    "api.subgroups": "new_group new_subgroups new_subgroups_by_enumeration split_group",
    "api.backends": (
        "Backend get_node_local_rank is_backend_available is_gloo_available is_mpi_available "
        "is_nccl_available is_torchelastic_launched is_ucc_available is_xccl_available"
    ),
    "api.collectives": (
        "all_gather all_gather_into_tensor all_gather_single all_to_all all_to_all_single barrier "
        "broadcast gather monitored_barrier scatter"
    ),
    "api.reductions": (
        "all_reduce reduce reduce_scatter reduce_scatter_single reduce_scatter_tensor scan"
    ),
    "api.p2p": "PROC_NULL P2POp batch_isend_irecv irecv isend probe recv send sendrecv",
    "api.synchronization": "Counter Lock",
    "api.waiting": "wait_all wait_any",
    "api.values": (
        "all_gather_values all_reduce_value all_to_all_values broadcast_value gather_values "
        "irecv_value isend_value recv_value scatter_values send_value"
    ),
    "api.objects": (
        "all_gather_object broadcast_object_list gather_object recv_object_list "
        "scatter_object_list send_object_list"
    ),
    "api.debugging": "breakpoint",
    "api.shared_arrays": "empty share shared_empty",
    "launcher.functions": "launch spawn start",
    "launcher.ranks": "Ranks",
    "rpc.legacy": "get_worker_id init_model_parallel join_rpc sync_rpc",
    "rpc.core.options": "RpcBackend",
    "rpc.api": "init_rpc remote",
}
_SUBMODULES = ("autograd", "collective_utils", "elastic", "futures", "optim", "rpc", "testing")

_HOMES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}
__all__ = sorted(_HOMES.keys() - {"breakpoint"})  # a star import must not hide the built-in
_shadowing.check()


def __getattr__(name: str) -> object:
    if name in _SUBMODULES:
        return _importlib.import_module(f"zmqdist.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'zmqdist' has no attribute {name!r}")
    value = globals()[name] = getattr(_importlib.import_module(f"zmqdist.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*_HOMES, *_SUBMODULES, "__version__"]
