"""The store that a launcher hosts. It lists the ranks' processes from the start."""

import contextlib
import sys
from collections.abc import Iterator

import msgspec

from zmqdist.base.units import variable
from zmqdist.host.descriptors import make_room_for
from zmqdist.host.process import Process
from zmqdist.store.base import Store
from zmqdist.store.client import ZmqStore

_KEY = "zmqdist/launched"
_MOST_RANKS_IN_PROCESS = 128


@contextlib.contextmanager
def hosting(endpoint: str, pids: list[int]) -> Iterator[None]:
    """Serve the store inside a `with` block.

    The server needs a descriptor for each rank, and the launcher three. So in a large job the
    server runs in a process of its own, which ends when the launcher's end of its input closes.
    """
    if len(pids) <= _MOST_RANKS_IN_PROCESS:
        with _serve(endpoint, pids):
            yield
        return
    import subprocess

    code = f"import sys; sys.path[:] = {sys.path!r}; import {__name__} as m; m.serve_until_closed()"
    command = [sys.executable, "-c", code, endpoint, *map(str, pids)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        yield


def serve_until_closed() -> None:
    endpoint, *pids = sys.argv[1:]
    make_room_for(len(pids), "the store's clients")
    with _serve(endpoint, list(map(int, pids))):
        sys.stdin.read()


def _serve(endpoint: str, pids: list[int]) -> ZmqStore:
    store = ZmqStore(endpoint, is_master=True)
    store.set(_KEY, msgspec.msgpack.encode([Process.of(pid) for pid in pids]))
    return store


def launched_processes(store: Store, size: int) -> list[Process]:
    """Empty unless this is our launcher's store, and the group is all of its ranks."""
    if not isinstance(store, ZmqStore) or store.endpoint != variable("ZMQDIST_STORE"):
        return []
    processes = msgspec.msgpack.decode(store.get(_KEY), type=list[Process])
    return processes if len(processes) == size and Process.current() in processes else []
