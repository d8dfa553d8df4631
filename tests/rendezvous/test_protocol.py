"""The rendezvous's verdicts, with the order of arrival under the test's control."""

import signal
import time

import pytest

import zmqdist as dist
from tests.polling import eventually
from zmqdist.rendezvous import protocol
from zmqdist.rendezvous.init_method import RendezvousParams
from zmqdist.rendezvous.log import Log
from zmqdist.rendezvous.protocol import Rendezvous

ELSEWHERE = """
    from zmqdist.rendezvous.protocol import Rendezvous
    from zmqdist.rendezvous.init_method import RendezvousParams
    store = dist.ZmqStore(endpoint)
    while True:
        try:
            with Rendezvous(RendezvousParams(store, rank, size), "test", 60) as rendezvous:
                rendezvous.join({})
            print("joined")
        except (KeyboardInterrupt, dist.DistError) as error:
            print(repr(error))
        input()
"""


@pytest.fixture
def elsewhere(script, master):
    """Starts a rank in another process, and returns once it is in the log."""

    def start(rank, size):
        before = entries(master)
        code = "    signal.signal(signal.SIGINT, signal.default_int_handler)" + ELSEWHERE
        other = script(code, endpoint=master.endpoint, rank=rank, size=size)
        eventually(lambda: entries(master) > before)
        return other

    return start


def entries(store):
    names = (key.removesuffix("/log") for key in store.list_keys() if key.endswith("/log"))
    return sum(len(Log(store, name).read()) for name in names)


def join(store, rank, size, seconds=20):
    with Rendezvous(RendezvousParams(store, rank, size), "test", seconds) as rendezvous:
        return [peer.rank for peer in rendezvous.join({})]


def test_ranks_swap_messages_in_one_rendezvous_after_another(pair, background):
    def attend(rank):
        for turn in range(10):
            with Rendezvous(RendezvousParams(pair[rank % 2], rank, 4), "test", 20) as rendezvous:
                peers = rendezvous.join({"turn": str(turn)}, bytes([rank]))
                assert [peer.payload for peer in peers] == [b"\0", b"\1", b"\2", b"\3"]
                assert rendezvous.broadcast(bytes([rank, turn])) == bytes([0, turn])
                assert rendezvous.all_gather(b"x" * rank) == [b"", b"x", b"xx", b"xxx"]

    for rank in [background(attend, rank) for rank in range(4)]:
        rank.result()


def test_all_waiters_name_exactly_the_absent_and_can_try_again(master, background):
    patient = background(join, master, 0, 4)
    eventually(lambda: entries(master))
    for waiter in (patient, background(join, master, 2, 4, 0.1)):
        assert isinstance(waiter.exception(), dist.DistTimeoutError)
        assert waiter.exception().ranks == [1, 3]
    for rank in [background(join, master, rank, 4) for rank in range(4)]:
        assert rank.result() == [0, 1, 2, 3]


def test_an_exception_on_one_rank_reaches_the_others(master, background):
    def attend(rank):
        with Rendezvous(RendezvousParams(master, rank, 2), "test", 20, names=[4, 7]) as rendezvous:
            rendezvous.join({})
            rendezvous.all_gather(bytes(1 // (1 - rank)))

    waiter, culprit = background(attend, 0), background(attend, 1)
    assert isinstance(culprit.exception(), ZeroDivisionError)
    assert waiter.exception().ranks == [7]
    assert "rank 7 gave up: ZeroDivisionError" in str(waiter.exception())


def test_a_network_error_of_its_own_is_not_blamed_on_the_host(master):
    with (
        pytest.raises(dist.DistNetworkError, match="cannot listen"),
        Rendezvous(RendezvousParams(master, 0, 1, hosted_by_rank_0=True), "test", 20) as rendezvous,
    ):
        rendezvous.join({})
        raise dist.DistNetworkError("cannot listen")


def test_a_rank_that_dies_while_waiting_is_named(master, elsewhere):
    elsewhere(1, 3).kill()
    with pytest.raises(dist.PeerFailedError) as caught:
        join(master, 0, 3)
    assert caught.value.ranks == [1]


def test_a_killed_rank_is_replaced_by_its_successor(master, elsewhere):
    elsewhere(1, 2).kill()
    successor = elsewhere(1, 2)
    assert join(master, 0, 2) == [0, 1]
    assert successor.line() == "joined"


def test_a_rank_that_waits_beside_a_killed_one_moves_on_with_its_successor(
    master, elsewhere, background, monkeypatch
):
    monkeypatch.setattr(Rendezvous, "_dead", lambda _: [])  # the successor comes before it looks
    elsewhere(1, 3).kill()
    waiter = background(join, master, 0, 3)
    eventually(lambda: entries(master) == 2)
    elsewhere(1, 3)
    assert join(master, 2, 3) == waiter.result() == [0, 1, 2]


def test_a_rank_that_comes_after_a_refusal_hears_why(master, elsewhere):
    for twin in (elsewhere(1, 2), elsewhere(1, 2)):
        assert "both claim rank 1" in twin.line()
    with pytest.raises(dist.DistBackendError, match="both claim rank 1"):
        join(master, 0, 2)


def test_a_rank_that_reads_its_own_entry_late_is_refused_too(master, elsewhere, monkeypatch):
    def append_and_fall_behind(log, entry):
        monkeypatch.undo()
        log.append(entry)
        assert "both claim rank 1" in twin.line()

    twin = elsewhere(1, 2)
    monkeypatch.setattr(Log, "append", append_and_fall_behind)
    with pytest.raises(dist.DistBackendError, match="both claim rank 1"):
        join(master, 1, 2, seconds=5)


def test_a_second_claim_on_a_formed_group_is_refused(master, elsewhere, monkeypatch):
    monkeypatch.setattr(protocol, "_GRACE", 0.1)
    assert [rank.line() for rank in (elsewhere(0, 2), elsewhere(1, 2))] == ["joined"] * 2
    with pytest.raises(dist.DistBackendError, match="both claim rank 1"):
        join(master, 1, 2)


def test_a_rank_that_gave_up_and_came_back_is_not_reported_dead(master, elsewhere):
    other = elsewhere(0, 2)
    time.sleep(0.1)  # until it has the reply to its announcement
    other.process.send_signal(signal.SIGINT)
    assert other.line() == "KeyboardInterrupt()"
    before = entries(master)
    other.proceed()
    eventually(lambda: entries(master) > before)
    assert join(master, 1, 2) == [0, 1]
