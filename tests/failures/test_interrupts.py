"""The public calls, each with a signal handler that raises or calls in at a random moment of it."""

import contextlib
import inspect
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import zmqdist as dist
from tests.failures.interrupts import interrupt, moments, with_handler
from tests.jobs import on_ranks
from tests.rpc.workers import on_workers
from zmqdist import rpc

MOMENTS = int(os.environ.get("CHAOS_MOMENTS", 3))
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def group_calls(group, value):
    """For two ranks. `value` fills whatever they send."""
    rank = dist.get_rank()
    one, two = np.full(3000, value), np.full(6000, value)
    pair, out = [one.copy(), one.copy()], one.copy()
    thing = [range(value), one]
    on_root = pair if rank == 0 else None
    exchange = [
        dist.P2POp(*each, 1 - rank, group) for each in ((dist.isend, one), (dist.irecv, out))
    ]

    def started():
        return [dist.all_reduce(one, group=group, async_op=True), dist.barrier(group, True)]

    def probe():
        if rank == 0:
            dist.probe(1, group)
        (dist.send if rank else dist.recv)(one, 1 - rank, group)

    def pass_value(src):
        if rank == src:
            dist.isend_value(thing, 1 - src, group).wait()
        else:
            dist.irecv_value(src, group).result()

    def wait_any():
        works = started()
        works[1 - dist.wait_any(works)].wait()

    destroy, alone = dist.destroy_process_group, [[0], [1]]
    return {
        "barrier": lambda: dist.barrier(group),
        "monitored_barrier": lambda: dist.monitored_barrier(group),
        "broadcast": lambda: dist.broadcast(one[::2], 0, group),
        "all_reduce": lambda: dist.all_reduce(one, group=group),
        "async": lambda: dist.all_reduce(one, group=group, async_op=True).get_future().wait(),
        "reduce": lambda: dist.reduce(one, 0, group=group),
        "all_gather": lambda: dist.all_gather(pair, one, group),
        "all_gather_single": lambda: dist.all_gather_single(two, one, group),
        "all_gather_into_tensor": lambda: dist.all_gather_into_tensor(two, one, group),
        "gather": lambda: dist.gather(one, on_root, 0, group),
        "scatter": lambda: dist.scatter(one, on_root, 0, group),
        "reduce_scatter": lambda: dist.reduce_scatter(one, pair, group=group),
        "reduce_scatter_single": lambda: dist.reduce_scatter_single(one, two, group=group),
        "reduce_scatter_tensor": lambda: dist.reduce_scatter_tensor(one, two, group=group),
        "all_to_all": lambda: dist.all_to_all(pair, [one, one], group),
        "all_to_all_single": lambda: dist.all_to_all_single(out, one, group=group),
        "send": lambda: (dist.recv if rank else dist.send)(one, 1 - rank, group),
        "recv": lambda: (dist.send if rank else dist.recv)(one, 1 - rank, group),
        "isend": lambda: (dist.irecv if rank else dist.isend)(one, 1 - rank, group).wait(),
        "irecv": lambda: (dist.isend if rank else dist.irecv)(one, 1 - rank, group).wait(),
        "batch_isend_irecv": lambda: [work.wait() for work in dist.batch_isend_irecv(exchange)],
        "sendrecv": lambda: dist.sendrecv(one, 1 - rank, out, 1 - rank, group),
        "scan": lambda: dist.scan(one, group=group, exclusive=True),
        "all_to_all_values": lambda: dist.all_to_all_values([thing, thing], group),
        "isend_value": lambda: pass_value(0),
        "irecv_value": lambda: pass_value(1),
        "Counter": lambda: dist.Counter(0, group).fetch_add(1),
        "Lock": lambda: dist.Lock(group).acquire(blocking=False),
        "probe": probe,
        "wait_any": wait_any,
        "wait_all": lambda: dist.wait_all(started()),
        "all_reduce_value": lambda: dist.all_reduce_value({"a": one, "b": value}, group=group),
        "gather_values": lambda: dist.gather_values(thing, 0, group),
        "scatter_values": lambda: dist.scatter_values(on_root, 0, group),
        "send_value": lambda: (
            dist.recv_value(0, group) if rank else dist.send_value(thing, 1, group)
        ),
        "recv_value": lambda: (
            dist.send_value(thing, 0, group) if rank else dist.recv_value(1, group)
        ),
        "broadcast_value": lambda: dist.broadcast_value(thing, 0, group),
        "all_gather_values": lambda: dist.all_gather_values(thing, group),
        "all_gather_object": lambda: dist.all_gather_object([None, None], thing, group),
        "broadcast_object_list": lambda: dist.broadcast_object_list(thing, 0, group),
        "gather_object": lambda: dist.gather_object(thing, [None, None], 0, group),
        "scatter_object_list": lambda: dist.scatter_object_list([None], thing, 0, group),
        "send_object_list": lambda: (dist.recv_object_list if rank else dist.send_object_list)(
            thing, 1 - rank, group
        ),
        "recv_object_list": lambda: (dist.send_object_list if rank else dist.recv_object_list)(
            thing, 1 - rank, group
        ),
        "share": lambda: dist.share(one, 0, group),
        "shared_empty": lambda: dist.shared_empty(5, int, group),
        "empty": lambda: dist.all_reduce(dist.empty(5000, np.uint64), group=group),
        "new_group": lambda: destroy(dist.new_group([rank])),
        "new_subgroups": lambda: destroy(dist.new_subgroups(1, group)[0]),
        "new_subgroups_by_enumeration": lambda: destroy(
            dist.new_subgroups_by_enumeration(alone)[0]
        ),
        "split_group": lambda: destroy(dist.split_group(group, alone)),
    }


def test_nothing_of_an_interrupted_group_call_reaches_a_later_one():
    def rank():
        for name in group_calls(None, 1):
            group_calls(None, 1)[name]()
            points = dist.broadcast_value(with_handler(group_calls(None, 1)[name]))
            for at in moments(points, MOMENTS, name):
                group = dist.new_group(timeout=30)
                with contextlib.suppress(dist.PeerFailedError):
                    with_handler(
                        group_calls(group, 1)[name], interrupt, None if dist.get_rank() else at
                    )
                with contextlib.suppress(dist.PeerFailedError):
                    group._member.close()
                for numbers, array in dist.all_gather_values([range(at + 1), np.full(900, 2)]):
                    assert (numbers, array.tolist()) == (range(at + 1), [2] * 900), (name, at)

    on_ranks(2, rank)


def rpc_calls(value):
    """Each should return an array full of `value`."""
    small, large = np.full(900, value), np.full(30_000, value)
    return {
        "rpc_sync": lambda: rpc.rpc_sync(1, np.copy, (small,)),
        "a loan": lambda: rpc.rpc_sync(1, np.copy, (large,)),
        "rpc_async": lambda: rpc.rpc_async(1, np.copy, (large,)).then(lambda f: f.value()).wait(),
        "wait_all": lambda: rpc.wait_all([rpc.rpc_async(1, np.copy, (small,))])[0],
        "remote": lambda: rpc.remote(1, np.copy, (small,)).to_here(),
        "proxy": lambda: rpc.remote(1, np.copy, (small,)).rpc_sync().copy(),
        "an RRef as argument": lambda: rpc.rpc_sync(1, rpc.RRef.to_here, (rpc.RRef(small),)),
    }


def test_nothing_of_an_interrupted_rpc_reaches_a_later_one():
    def check():
        for name, call in rpc_calls(1).items():
            call()
            for at in moments(with_handler(call), 20 * MOMENTS, name):
                with_handler(call, interrupt, at)
                assert (rpc_calls(at + 1)[name]() == at + 1).all(), (name, at)

    on_workers(2, check)


def test_an_rpc_from_a_signal_handler_is_right_or_refused():
    def check():
        for name, call in rpc_calls(1).items():
            results, refusals = [], []

            def nested(name=name, results=results, refusals=refusals):
                try:
                    results.append((rpc_calls(2)[name]() == 2).all())
                except RuntimeError as error:
                    refusals.append(str(error))

            def outer(call=call, results=results):
                results.append((call() == 1).all())

            outer()
            for at in moments(with_handler(outer), 20 * MOMENTS, name):
                with_handler(outer, nested, at)
            assert all(results)
            assert all("has interrupted" in refusal for refusal in refusals), refusals

    on_workers(2, check)


@pytest.fixture(params=["hash", "file", "tcp"])
def store(request, tmp_path):
    make = {
        "hash": dist.HashStore,
        "file": lambda: dist.FileStore(tmp_path / "store"),
        "tcp": lambda: dist.TCPStore("127.0.0.1", 0, is_master=True),
    }
    with make[request.param]() as made:
        made.set_timeout(10)
        yield made


def store_calls(store):
    return {
        "set": lambda: store.set("k", "old"),
        "get": lambda: store.get("k"),
        "multi_set": lambda: store.multi_set(["k", "l"], ["old", "old"]),
        "multi_get": lambda: store.multi_get(["k", "l"]),
        "append": lambda: store.append("l", "x"),
        "add": lambda: store.add("n", 1),
        "compare_set": lambda: store.compare_set("l", "", "x"),
        "wait": lambda: store.wait(["k"]),
        "check": lambda: store.check(["k"]),
        "delete_key": lambda: store.delete_key("l"),
        "list_keys": lambda: store.list_keys(),
        "num_keys": lambda: store.num_keys(),
        "queue_push": lambda: store.queue_push("q", "x"),
        "queue_pop": lambda: (store.queue_push("q", "x"), store.queue_pop("q")),
        "queue_len": lambda: store.queue_len("q"),
        "barrier": lambda: store.barrier("b", 1),
    }


def test_a_store_serves_every_thread_after_an_interrupted_call(store):
    with ThreadPoolExecutor(1) as other:
        for name, call in store_calls(store).items():
            for at in moments(with_handler(call), 10 * MOMENTS, name):
                with_handler(call, interrupt, at)
                other.submit(store.set, "k", f"{name} {at}").result(10)
                assert store.get("k") == f"{name} {at}".encode()


def test_an_add_from_a_signal_handler_counts_or_is_refused(store):
    added = []

    def add():
        added.append(store.add("n", 1))

    def nested():
        try:
            add()
        except dist.DistStoreError as error:
            assert "has interrupted" in str(error)

    for at in range(1, with_handler(add) + 1):
        with_handler(add, nested, at)
    assert sorted(added) == list(range(1, len(added) + 1))
    assert store.add("n", 0) == len(added)


NEVER_WAIT = ("get_", "is_", "set_timeout", "clone", "transport_stats")
START_OR_END_A_JOB = {
    *("launch", "spawn", "start", "init_process_group", "destroy_process_group", "close"),
    *("init_rpc", "shutdown", "init_model_parallel", "sync_rpc", "join_rpc"),
}


def test_no_public_call_that_can_wait_is_left_out():
    def left_out(home, names, calls):
        routines = {n for n in names if inspect.isroutine(getattr(home, n)) and n[0] != "_"}
        return {n for n in routines if not n.startswith(NEVER_WAIT)} - START_OR_END_A_JOB - {*calls}

    on_groups = on_ranks(2, lambda: list(group_calls(None, 1)))[0]
    assert left_out(dist, dist.__all__, [*on_groups, "remote"]) == set()
    assert left_out(rpc, rpc.__all__, rpc_calls(1)) == set()
    assert left_out(dist.Store, dir(dist.Store), store_calls(None)) == set()
    assert left_out(dist, ["probe", "get_rank"], []) == {"probe"}


@contextlib.contextmanager
def frequent_signals():
    """SIGALRM is pytest-timeout's, so a thread sends another."""
    previous, over = signal.signal(signal.SIGUSR1, lambda *_: None), threading.Event()

    def send():
        while not over.wait(0.002):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    (sender := threading.Thread(target=send)).start()
    try:
        yield
    finally:
        over.set()
        sender.join()
        signal.signal(signal.SIGUSR1, previous)


def test_frequent_signals_do_not_put_off_a_stores_timeout(store):
    with frequent_signals(), pytest.raises(dist.DistStoreError, match="timeout"):
        store.wait(["never"], 0.1)


def test_a_handler_that_outlasts_a_stores_timeout_does_not_cancel_it(store):
    previous = signal.signal(signal.SIGUSR1, lambda *_: time.sleep(0.2))
    arguments = threading.main_thread().ident, signal.SIGUSR1
    (sender := threading.Timer(0.05, signal.pthread_kill, arguments)).start()
    try:
        with pytest.raises(dist.DistStoreError, match="timeout"):
            store.wait(["never"], 0.15)
    finally:
        sender.join()
        signal.signal(signal.SIGUSR1, previous)


def test_frequent_signals_do_not_hide_a_missing_server_or_a_slow_worker():
    with frequent_signals():
        with dist.TCPStore("127.0.0.1", 0, is_master=True) as master:
            client = dist.TCPStore("127.0.0.1", master.port)
            (closer := threading.Timer(0.1, master.close)).start()
            with pytest.raises(dist.DistNetworkError, match="is gone"):
                client.get("never")
            closer.join()
        rpc.init_rpc("solo", rank=0, world_size=1)
        try:
            with pytest.raises(dist.DistTimeoutError):
                rpc.rpc_sync(0, time.sleep, (0.5,), timeout=0.05)
        finally:
            rpc.shutdown()
