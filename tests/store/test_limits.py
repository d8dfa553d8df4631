"""Stores that meet stopped peers, vanished clients, forks, and the end of the descriptors."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import zmqdist as dist
from tests.forking import held_by_another_thread, in_a_child
from tests.polling import eventually
from zmqdist.store.protocol import Request
from zmqdist.store.table import Blocked, Table


def test_a_stopped_user_of_a_file_store_times_the_others_out(script, folder):
    path = str(folder / "store")
    store = dist.FileStore(path)
    holder = script(
        """
        def stop():
            print("locked")
            os.kill(os.getpid(), signal.SIGSTOP)
        store = dist.FileStore(path)
        store._handle.log(10)._locked(stop, 10)
        """,
        path=path,
    )
    assert holder.line() == "locked"
    store.set_timeout(0.1)
    joining = {"init_method": f"file://{path}", "rank": 0, "world_size": 2, "timeout": 0.1}
    with ThreadPoolExecutor() as pool:
        calls = pool.submit(store.set, "k", "v"), pool.submit(dist.init_process_group, **joining)
    for call in calls:
        with pytest.raises(dist.DistStoreError, match="holds the lock"):
            call.result()
    holder.kill()
    assert store.add("n", 2) == 2
    store.close()


def test_a_wait_for_many_keys_looks_at_each_only_a_few_times():
    class Counting(dict):
        looks = 0

        def __contains__(self, key):
            self.looks += 1
            return super().__contains__(key)

    table, keys = Table(), [str(n) for n in range(2000)]
    table._values, waiting = Counting(), Request("wait", keys)
    for key in keys:
        assert table.apply(waiting).key == key
        table.apply(Request("set", [key], [b""]))
    assert table._values.looks <= 2 * len(keys)
    table.apply(Request("delete_key", ["7"]))
    assert isinstance(table.apply(waiting), Blocked)


@pytest.mark.parametrize("scheme", ["tcp", "ipc"])
def test_requests_are_dropped_with_their_connection(scheme, script, folder, background):
    endpoint = "tcp://127.0.0.1:0" if scheme == "tcp" else f"ipc://{folder}/socket"
    with dist.ZmqStore(endpoint, is_master=True, timeout=0) as master:
        pending, staying = master._server._pending, background(master.get, "stays")
        client = script("dist.ZmqStore(at, timeout=0).get('leaves')", at=master.endpoint)
        eventually(lambda: len(pending._by_key) == 2)
        client.kill()
        eventually(lambda: list(pending._by_key) == ["stays"])
        master.set("stays", "here")
        assert staying.result() == b"here"


def test_a_host_that_is_short_of_descriptors_refuses_clients_and_lives(script, folder):
    endpoint = f"ipc://{folder}/socket"
    host = script(
        """
        import resource
        store = dist.ZmqStore(at, is_master=True)
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 40,) * 2)
        print("serving")
        input()
        """,
        at=endpoint,
    )
    host.line()
    clients = []
    with pytest.raises(dist.DistError, match="host of the store .* too many open files.* ulimit"):
        while len(clients) < 40:
            clients.append(dist.ZmqStore(endpoint))
    assert clients[0].add("n", 1) == 1
    for client in clients:
        client.close()
    host.proceed()
    host.finish()


def test_a_burst_of_threads_leaves_few_sockets_behind(master, background):
    client = dist.TCPStore("127.0.0.1", master.port)
    gets = [background(client.get, "k") for _ in range(40)]
    eventually(lambda: len(master._server._pending.waiting_for("k")) == 40)
    master.set("k", "v")
    assert [get.result() for get in gets] == [b"v"] * 40
    assert len(client._handle.connection._client._idle) < 20


@pytest.mark.parametrize("scheme", ["tcp", "ipc"])
def test_a_forked_child_does_not_keep_a_stores_address(scheme, script, folder):
    host = script(
        """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
        store = dist.ZmqStore(at, is_master=True)
        if not os.fork():
            print(os.getpid(), store.endpoint)
            time.sleep(100)
        input()
        os._exit(0) if at.startswith("ipc") else store.close()
        """,
        at="tcp://127.0.0.1:0" if scheme == "tcp" else f"ipc://{folder}/socket",
    )
    child, endpoint = host.line().split()
    try:
        host.proceed()
        host.process.wait()
        dist.ZmqStore(endpoint, is_master=True).close()
    finally:
        os.kill(int(child), signal.SIGKILL)


def test_a_removed_socket_is_named_as_the_cause(folder):
    (folder / "sockets").mkdir()
    with dist.ZmqStore(f"ipc://{folder}/sockets/store", is_master=True) as master:
        shutil.rmtree(folder / "sockets")
        assert master.add("n", 1) == 1
        with pytest.raises(dist.DistNetworkError, match="has been removed while in use"):
            dist.ZmqStore(master.endpoint, timeout=0.05)


def test_a_huge_world_or_group_is_refused_before_its_ranks_are_listed():
    for refuse in (
        lambda: dist.init_process_group(store=dist.HashStore(), rank=0, world_size=10**15),
        lambda: dist.ProcessGroup(dist.HashStore(), 0, 10**15),
        lambda: dist.rpc.init_rpc("worker", rank=0, world_size=10**15),
    ):
        with pytest.raises(ValueError, match="at most 512 ranks on a host"):
            refuse()
    dist.init_process_group(rank=0, world_size=1)
    with pytest.raises(ValueError, match="ranks must be distinct and below 1"):
        dist.new_group(range(10**15))
    dist.destroy_process_group()


def test_a_file_url_may_name_localhost(folder):
    dist.init_process_group(init_method=f"file://LocalHost{folder}/store", rank=0, world_size=1)
    assert (folder / "store").exists()
    dist.destroy_process_group()


def test_a_child_may_use_its_copy_of_a_hash_store_that_another_thread_was_using():
    store = dist.HashStore()
    store.set("before", "the fork")

    def child():
        assert (store.get("before"), store.add("count", 1)) == (b"the fork", 1)

    with held_by_another_thread(store._contents._lock):
        in_a_child(child)
