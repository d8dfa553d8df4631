"""The check-out protocol: its exact calls, and the race that it closes."""

from datetime import timedelta
from unittest import mock

import pytest

import zmqdist as dist
from tests.polling import eventually
from zmqdist.elastic.utils.store import barrier, get_all, store_timeout, synchronize

call = mock.call
READS = [call.get("p/0"), call.get("p/1"), call.get("p/2")]
CHECK_OUTS = [call.get("p/0.FIN"), call.get("p/1.FIN"), call.get("p/2.FIN")]


@pytest.fixture
def store():
    store = mock.Mock(spec=["get", "set", "set_timeout"])
    store.get.side_effect = str.encode
    return store


@pytest.mark.parametrize(("rank", "afterwards"), [(0, CHECK_OUTS), (1, []), (2, [])])
def test_get_all_reads_then_checks_out_and_only_rank_0_waits(store, rank, afterwards):
    assert get_all(store, rank, "p/", 3) == [b"p/0", b"p/1", b"p/2"]
    assert store.mock_calls == [*READS, call.set(f"p/{rank}.FIN", b"FIN"), *afterwards]


@pytest.mark.parametrize(
    ("given", "seconds"),
    [({}, 300), ({"barrier_timeout": 5}, 5), ({"timeout": timedelta(seconds=6)}, 6)],
)
def test_synchronize_sets_then_gets_all_under_its_own_timeout(store, given, seconds):
    store.timeout = timedelta(seconds=1234)
    assert synchronize(store, b"data", 1, 3, "p/", **given) == [b"p/0", b"p/1", b"p/2"]
    assert store.mock_calls == [
        call.set_timeout(timedelta(seconds=seconds)),
        call.set("p/1", b"data"),
        *READS,
        call.set("p/1.FIN", b"FIN"),
        call.set_timeout(timedelta(seconds=1234)),
    ]


def test_a_stand_in_needs_only_the_methods(store):
    assert synchronize(store, b"data", 0, 1, "p/") == [b"p/0"]


def test_store_timeout_restores_the_timeout_after_an_error():
    store = dist.HashStore()
    with pytest.raises(dist.DistStoreError, match="after 0.01 s"), store_timeout(store, 0.01):
        store.get("never")
    assert store.timeout == timedelta(seconds=300)


@pytest.mark.parametrize("with_ranks", [False, True])
def test_nobody_passes_the_barrier_early(background, with_ranks):
    shared = dist.HashStore()

    def walk(rank):
        shared.add("came", 1)
        barrier(shared.clone(), 4, "gate", 20, rank if with_ranks else None)
        return shared.get("came")

    assert [walker.result() for walker in [background(walk, r) for r in range(4)]] == [b"4"] * 4


def test_a_barrier_timeout_names_the_absent_ranks():
    store = dist.HashStore()
    with pytest.raises(dist.DistStoreError, match="ranks 1, 2 and 3 did not arrive"):
        barrier(store, 4, "gate", 0.01, rank=0)
    with pytest.raises(dist.DistStoreError, match="ranks 1 and 3 did not arrive"):
        barrier(store, 4, "gate", 0.01, rank=2)
    with pytest.raises(dist.DistStoreError, match="timeout.*other"):
        barrier(store, 4, "other", 0.01)


@pytest.mark.parametrize("ranks", [(None, None), (0, 1), (1, 0)])
def test_a_barrier_that_is_tried_again_still_waits_for_the_others(background, ranks):
    store = dist.HashStore()
    for _ in range(3):
        with pytest.raises(dist.DistStoreError, match="timeout"):
            barrier(store, 2, "gate", 0.01, ranks[0])
    for caller in [background(barrier, store.clone(), 2, "gate", 20, rank) for rank in ranks]:
        caller.result()


def test_synchronize_that_is_tried_again_still_waits_for_the_others():
    store = dist.HashStore()
    for _ in range(2):
        with pytest.raises(dist.DistStoreError, match="timeout.*p/1"):
            synchronize(store, "mine", 0, 2, "p/", 0.01)


def test_without_ranks_the_first_to_arrive_leaves_last(background):
    store = dist.HashStore()
    with pytest.raises(dist.DistStoreError, match="timeout"):
        barrier(store, 2, "gate", 0.01)
    first = store.clone()
    first.get = mock.Mock(wraps=first.get)
    waiting = background(barrier, first, 2, "gate", 20)
    eventually(lambda: store.add("gate/arrived", 0) == 2)
    barrier(store, 2, "gate", 20)
    waiting.result()
    assert call("gate/1.FIN") in first.get.mock_calls


def test_the_utilities_work_on_a_torch_store(background):
    shared = pytest.importorskip("torch.distributed").HashStore()

    def member(rank):
        barrier(shared, 2, "gate", 20, rank)
        return synchronize(shared, f"from {rank}", rank, 2, "p/", 20)

    for result in [background(member, rank) for rank in range(2)]:
        assert result.result() == [b"from 0", b"from 1"]


# Three forked ranks in each turn. The host ends by os._exit, so its server cannot linger.
RACE = """
    import select
    from zmqdist.elastic.utils.store import barrier, synchronize
    Store = dist.ZmqStore

    class Slow(Store):
        def get(self, key):
            if key in ("p/2", "gate/open"):  # the last read gives the host time to end
                select.select([host_ended], [], [], patience)
            return super().get(key)

    def run(rank, store):
        if how == "barrier":
            return barrier(store, 3, "gate", 20, rank)
        if how == "synchronize":
            values = synchronize(store, str(rank), rank, 3, "p/", 20)
        else:
            store.set(f"p/{rank}", str(rank))
            values = [store.get(f"p/{other}") for other in range(3)]
        assert values == [b"0", b"1", b"2"]

    def fork(rank, endpoint):
        if pid := os.fork():
            return pid
        try:
            store = (Slow if rank else Store)(endpoint, is_master=rank == 0, timeout=20)
            run(rank, store)
        except dist.DistNetworkError:
            os._exit(3)
        os._exit(0)

    failures = 0
    for turn in range(turns):
        host_ended, host_lives = os.pipe()
        pids = [fork(0, f"ipc://{folder}/{turn}")]
        os.close(host_lives)
        pids += [fork(rank, f"ipc://{folder}/{turn}") for rank in (1, 2)]
        failures += any([os.waitpid(pid, 0)[1] for pid in pids])
        os.close(host_ended)
    print(failures)
"""


@pytest.mark.parametrize(("how", "turns"), [("synchronize", 60), ("barrier", 30)])
def test_a_host_that_ends_at_once_never_strands_a_reader(script, folder, how, turns):
    assert script(RACE, how=how, turns=turns, patience=0.005, folder=str(folder)).finish() == "0"


def test_without_checking_out_the_same_race_is_lost(script, folder):
    assert script(RACE, how="plain", turns=3, patience=20, folder=str(folder)).finish() == "3"
