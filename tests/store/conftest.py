import contextlib
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import zmqdist as dist
from tests.store.processes import Script


@pytest.fixture
def folder(monkeypatch, clean_environment):
    """Short enough for a socket's path, and this test's runtime folder too."""
    with tempfile.TemporaryDirectory(dir="/tmp") as path:
        monkeypatch.setenv("ZMQDIST_RUNTIME_DIR", path)
        yield Path(path)


@pytest.fixture
def script(folder):
    with contextlib.ExitStack() as stack:
        yield lambda *a, **k: stack.enter_context(contextlib.closing(Script(*a, **k)))


@pytest.fixture
def background():
    """Runs a call in a thread, and returns its future."""
    with ThreadPoolExecutor(64) as pool:
        yield pool.submit


@pytest.fixture
def master():
    with dist.TCPStore("127.0.0.1", 0, is_master=True, timeout=20) as store:
        yield store


def _tcp(stack, folder):
    master = stack.enter_context(dist.TCPStore("127.0.0.1", 0, is_master=True))
    return master, dist.TCPStore("localhost", master.port)


def _ipc(stack, folder):
    master = stack.enter_context(dist.ZmqStore(f"ipc://{folder}/socket", is_master=True))
    return dist.ZmqStore(master.endpoint), master


def _file(stack, folder):
    (folder / "file").touch()
    return dist.FileStore(folder / "file", 2), dist.FileStore(str(folder / "file"), 2)


def _hash(stack, folder):
    store = dist.HashStore()
    return store, store.clone()


def _torch(stack, folder):
    torch = pytest.importorskip("torch.distributed")
    listener = socket.create_server(("127.0.0.1", 0))  # or else torch listens on every address
    port = listener.getsockname()[1]
    master = torch.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    return master, torch.TCPStore("127.0.0.1", port)


def _prefixed(make):
    def pair(stack, folder):
        inner = make(stack, folder)
        for store in inner:
            stack.callback(getattr(store, "close", lambda: None))
        inner[0].set("outside", "of the prefix")
        return [dist.PrefixStore("b", dist.PrefixStore("a", store)) for store in inner]

    return pair


KINDS = {
    "tcp": _tcp,
    "ipc": _ipc,
    "file": _file,
    "hash": _hash,
    "prefix-tcp": _prefixed(_tcp),
    "prefix-file": _prefixed(_file),
    "prefix-torch": _prefixed(_torch),
}


@pytest.fixture(params=KINDS)
def pair(request, folder):
    """Two handles on one fresh store, of each kind in turn."""
    with contextlib.ExitStack() as stack:
        stores = [stack.enter_context(store) for store in KINDS[request.param](stack, folder)]
        for store in stores:
            store.set_timeout(20)
        yield stores
