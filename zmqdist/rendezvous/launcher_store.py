"""The store that a launcher hosts. It lists the ranks' processes from the start."""

import msgspec

from zmqdist.base.units import variable
from zmqdist.host.process import Process
from zmqdist.store.base import Store
from zmqdist.store.client import ZmqStore

_KEY = "zmqdist/launched"


def host_for(endpoint: str, pids: list[int]) -> ZmqStore:
    store = ZmqStore(endpoint, is_master=True)
    store.set(_KEY, msgspec.msgpack.encode([Process.of(pid) for pid in pids]))
    return store


def launched_processes(store: Store, size: int) -> list[Process]:
    """Empty unless this is our launcher's store, and the group is all of its ranks."""
    if not isinstance(store, ZmqStore) or store.endpoint != variable("ZMQDIST_STORE"):
        return []
    processes = msgspec.msgpack.decode(store.get(_KEY), type=list[Process])
    return processes if len(processes) == size and Process.current() in processes else []
