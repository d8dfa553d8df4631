"""A served store's life: starting, lingering, and being gone."""

import gc
import os
import signal
import socket
import time
import weakref

import pytest

import zmqdist as dist
from tests.polling import eventually
from tests.store.processes import free_port
from zmqdist.store.server import LINGER_SECONDS

PROMPTLY = LINGER_SECONDS / 2
HOST = """
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    store.set("k", "v")
    print(store.port)
    input()
"""


def test_clients_may_start_before_the_master_which_waits_for_them(background):
    port = free_port()
    early = background(dist.TCPStore, "127.0.0.1", port, 3)
    time.sleep(0.1)
    master = background(dist.TCPStore, "127.0.0.1", port, 3, True)
    with early.result() as first:
        first.set("k", "v")
        assert not master.done()
        with dist.TCPStore("127.0.0.1", port), master.result() as store:
            assert (store.host, store.port, store.get("k")) == ("127.0.0.1", port, b"v")


def test_a_master_counts_the_absent_clients_and_frees_its_port():
    port = free_port()
    with pytest.raises(dist.DistStoreError, match="2 of 2 clients"):
        dist.TCPStore("127.0.0.1", port, 3, True, 0.05)
    with pytest.raises(dist.DistNetworkError, match=f"no zmqdist store answers at .*:{port}"):
        dist.TCPStore("127.0.0.1", port, timeout=0.05)
    with dist.TCPStore("127.0.0.1", port, 3, True, wait_for_workers=False) as store:
        assert store.num_keys() == 0


def test_an_address_in_use_says_what_to_set(master):
    with pytest.raises(dist.DistNetworkError, match="already in use.*MASTER_PORT"):
        dist.TCPStore("127.0.0.1", master.port, is_master=True)
    assert master.add("n", 1) == 1


def test_a_tcp_store_listens_only_on_the_address_given(master):
    with open("/proc/net/tcp") as table:
        rows = [line.split() for line in table]
    listening = [row[1] for row in rows if row[3] == "0A" and row[1].endswith(f"{master.port:04X}")]
    assert listening == [f"0100007F:{master.port:04X}"]


def test_a_client_cannot_pick_a_port():
    with pytest.raises(ValueError, match="master's .port"):
        dist.TCPStore("127.0.0.1", 0)


def test_a_host_that_has_returned_serves_until_its_client_has_gone(script):
    port = free_port()
    host = script('dist.TCPStore("127.0.0.1", port, 2, True).set("k", "v")', port=port)
    reader = script(
        'store = dist.TCPStore("127.0.0.1", port, 2); time.sleep(1); print(store.get("k"))',
        port=port,
    )
    assert reader.finish() == "b'v'"
    start = time.monotonic()
    assert host.finish() == ""
    assert time.monotonic() - start < PROMPTLY


def test_a_host_lingers_for_a_bounded_time(script):
    host = script("    import zmqdist.store.server as s; s.LINGER_SECONDS = 0.3" + HOST)
    with dist.TCPStore("127.0.0.1", int(host.line())) as client:
        host.proceed()
        host.finish()
        with pytest.raises(dist.DistNetworkError, match="is gone"):
            client.get("k")


def test_a_host_does_not_linger_for_a_killed_client_however_busy_it_is(script):
    host = script(HOST)
    port = int(host.line())
    client = script('store = dist.TCPStore("127.0.0.1", port); print(); input()', port=port)
    client.line()
    host.proceed()
    client.kill()
    start = time.monotonic()
    with pytest.raises(dist.DistNetworkError):
        while True:
            dist.TCPStore("127.0.0.1", port, timeout=0.5).close()
    host.finish()
    assert time.monotonic() - start < PROMPTLY


def test_a_dropped_master_stops_after_its_last_client_and_is_freed():
    master = dist.TCPStore("127.0.0.1", 0, is_master=True)
    server, port = weakref.ref(master._server), master.port
    with dist.TCPStore("127.0.0.1", port) as client:
        del master
        time.sleep(0.25)
        assert client.add("n", 1) == 1
    eventually(lambda: gc.collect() >= 0 and server() is None)
    socket.create_server(("127.0.0.1", port)).close()


@pytest.mark.parametrize("child_keeps_sockets", [False, True])
def test_a_killed_server_fails_blocked_and_later_calls(script, background, child_keeps_sockets):
    host = script(HOST + "    fork and os.fork(); print(); input()", fork=child_keeps_sockets)
    with dist.TCPStore("127.0.0.1", int(host.line()), timeout=30) as client:
        host.proceed()
        host.line()
        blocked = background(client.get, "never")
        host.kill()
        assert isinstance(blocked.exception(PROMPTLY), dist.DistNetworkError)
        with pytest.raises(dist.DistNetworkError, match="is gone"):
            client.set("k", "v")


def test_a_stopped_server_is_noticed_on_a_socket_that_never_reached_it(script, master):
    client = script(
        """
        import warnings
        warnings.filterwarnings("ignore", ".*multi-threaded")
        store = dist.TCPStore("127.0.0.1", port, timeout=30)
        print()
        input()
        if os.fork():
            os.wait()
        else:
            try:
                store.get("k")
            except dist.DistError as error:
                print(error)
        """,
        port=master.port,
    )
    client.line()
    master.close()
    client.proceed()
    assert "is gone" in client.finish()


def test_a_client_never_takes_a_new_server_for_its_old_one(master):
    with dist.TCPStore("127.0.0.1", master.port) as client:
        assert client.add("n", 1) == 1
        master.close()
        with dist.TCPStore("127.0.0.1", master.port, is_master=True) as successor:
            time.sleep(0.25)  # ZeroMQ reconnects by itself
            with pytest.raises(dist.DistNetworkError, match="is gone"):
                client.add("n", 1)
            assert successor.list_keys() == []


def test_an_add_that_timed_out_on_a_frozen_server_is_applied_once(script):
    host = script(HOST)
    with dist.TCPStore("127.0.0.1", int(host.line())) as client:
        impatient = client.clone()
        impatient.set_timeout(0.05)
        host.process.send_signal(signal.SIGSTOP)
        os.waitpid(host.process.pid, os.WUNTRACED)
        with pytest.raises(dist.DistStoreError, match="may still apply this add"):
            impatient.add("n", 1)
        host.process.send_signal(signal.SIGCONT)
        time.sleep(0.2)
        assert client.add("n", 10) in (10, 11)
        assert client.get("k") == b"v"


def test_a_closed_store_says_so(master):
    client = dist.TCPStore("127.0.0.1", master.port)
    client.close()
    client.close()
    with pytest.raises(dist.DistNetworkError, match="is closed"):
        client.get("k")


@pytest.mark.parametrize("make", ["TCPStore('127.0.0.1', 0, is_master=True)", "FileStore(path)"])
def test_a_forked_child_uses_the_store_and_leaves_it_intact(script, folder, make):
    parent = script(
        f"""
        import warnings
        warnings.filterwarnings("ignore", ".*multi-threaded")
        store = dist.{make}
        store.add("n", 1)
        if not os.fork():
            store.add("n", 10)
            sys.exit()
        print(os.wait()[1], store.add("n", 100))
        """,
        path=str(folder / "file"),
    )
    assert parent.finish() == "0 111"


def test_ctrl_c_ends_every_wait_and_leaves_the_store_usable(script, folder):
    waiter = script(
        """
        import threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        init = dist.init_process_group

        def interrupt(call, *args, **kwargs):
            def press():
                pressed.append(time.monotonic())
                os.kill(os.getpid(), signal.SIGINT)

            pressed = []
            threading.Timer(0.15, press).start()
            try:
                call(*args, **kwargs)
            except KeyboardInterrupt:
                print(time.monotonic() - pressed[0])

        served = dist.TCPStore("127.0.0.1", 0, is_master=True)
        for store in (served, dist.FileStore(f"{folder}/file"), dist.HashStore()):
            interrupt(store.get, "late")
            store.multi_set(["late", "next"], ["stale", "own"])
            assert store.get("next") == b"own"
        interrupt(dist.ZmqStore, f"ipc://{folder}/a")
        interrupt(dist.ZmqStore, f"ipc://{folder}/a", 2, True)
        interrupt(init, init_method=f"ipc://{folder}/b", rank=1, world_size=2)
        interrupt(init, init_method=f"ipc://{folder}/b", rank=0, world_size=2)
        interrupt(init, init_method=f"file://{folder}/c", rank=1, world_size=2)
        init(init_method=f"ipc://{folder}/b", rank=0, world_size=1)
        """,
        folder=str(folder),
    )
    delays = [float(line) for line in waiter.finish().split()]
    assert len(delays) == 8
    assert max(delays) < 2
    assert list(folder.iterdir()) == []
