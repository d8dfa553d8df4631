"""Exchange on its own."""

import math
import mmap
import sys
import time

import numpy as np
import pytest

import shm
from tests.shm.exchanges import Hooks, exchanges, on_threads

SUM = 0


@pytest.mark.parametrize("first_round", [0, *range(2**32 - 8, 2**32 - 2)])
def test_collectives_work_across_the_wrap_of_the_round_counter(first_round):
    def rank(exchange, me):
        for count in (5, 3000, 300):
            array, gathered = np.arange(count) * 10**me, np.zeros((3, count), int)
            time.sleep(0.002 * me)
            assert exchange.all_gather_single(gathered, array)
            assert exchange.all_reduce(array, SUM)
            assert np.array_equal(gathered, np.outer([1, 10, 100], np.arange(count)))
            assert np.array_equal(array, 111 * np.arange(count))
        return exchange.started, exchange.carried()

    results = on_threads(exchanges(3, first_round=first_round, slice_from=8192), rank)
    assert results == [(6, ((0, 0), (2, 80), (4, 52_800)))] * 3


def test_a_sleeper_is_woken_by_the_last_rank_rather_than_by_its_next_check():
    def rank(exchange, me):
        for turn in range(6):
            time.sleep(0.02 * (turn % 3 == me))
            exchange.barrier()

    start = time.monotonic()
    on_threads(exchanges(3, timeout=30), rank)
    assert time.monotonic() - start < 20


def test_a_hook_may_ask_to_sleep_without_limit():
    class Patient:
        checks = 0

        def check(self, waited):
            self.checks += 1
            return math.inf

    memory, hooks = mmap.mmap(-1, shm.board_bytes(2, 64, 64)), Patient()
    pair = [shm.Exchange(memory, rank, (0, 1), hooks, 64, 64) for rank in range(2)]
    results = on_threads(pair, lambda exchange, me: time.sleep(0.1 * me) or exchange.barrier())
    assert results == [True, True]
    assert hooks.checks <= 1


def test_a_mismatch_raises_what_the_hook_returns_and_leaves_the_exchange_usable():
    def rank(exchange, me):
        array = np.array([me])
        with pytest.raises(LookupError) as caught:
            exchange.broadcast(array, 10 + me)
        assert exchange.broadcast(array, 11)
        return caught.value.args[0], array.tolist(), exchange.all_gather_bytes("hello", b"x" * me)

    assert on_threads(exchanges(2), rank) == [([b"10", b"11"], [1], [b"", b"x"])] * 2


def test_giving_up_names_the_missing_closes_the_exchange_and_tells_the_others():
    first, second, _ = exchanges(3, timeout=0.02)
    first.write_note(b"last words")
    assert not second.has_left(0)
    with pytest.raises(TimeoutError, match=r"\[1, 2\]"):
        first.barrier()
    assert first.closed and not first.barrier()
    first.write_note(b"too late")
    assert second.has_left(0) and second.read_note(0) == b"last words"


def test_what_cannot_be_used_as_it_is_is_declined_without_a_round():
    exchange, _ = exchanges(2)
    array, frozen = np.zeros(4), np.frombuffer(bytes(32))
    unaligned = np.frombuffer(bytearray(33), offset=1)
    references = sys.getrefcount(array)
    for unusable in (
        [1.0],
        array[::2],
        frozen,
        unaligned,
        array.astype(object),
        array.astype(">f8"),
    ):
        assert exchange.all_reduce(unusable, SUM) is False
    for op in (-1, 8, 2**70, "sum", True, 5):
        assert exchange.all_reduce(array, op) is False
    for root in (0, 12, 10.0, None):
        assert exchange.broadcast(array, root) is False
    for outputs in ([array], [array, array.astype("f4")], [array[:3], array], (array, array)):
        assert exchange.all_gather(outputs, array) is False
    del outputs
    exchange.owner = 1
    assert exchange.barrier() is False
    assert exchange.started == 0
    assert sys.getrefcount(array) == references
    with pytest.raises(TypeError, match="missing 1 required"):
        exchange.all_reduce(array)
    with pytest.raises(ValueError, match="at most 1024 bytes"):
        exchange.all_gather_bytes("hello", bytes(1025))
    with pytest.raises(RuntimeError, match="inside a collective"):
        exchange.swap(b"")


def test_release_lets_go_of_the_memory_for_good():
    memory = mmap.mmap(-1, shm.board_bytes(1, 64, 64))
    exchange = shm.Exchange(memory, 0, (0,), Hooks(), 64, 64)
    with pytest.raises(BufferError):
        memory.close()
    assert exchange.release()
    memory.close()
    exchange.leave()
    exchange.write_note(b"nobody reads this")
    exchange.closed = False
    assert exchange.barrier() is False
    assert exchange.all_gather_bytes("hello", b"") is None
    with pytest.raises(ValueError, match="no rank 0"):
        exchange.read_note(0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rank": 2}, "no rank 2"),
        ({"names": tuple(range(513))}, "at most 512"),
        ({"mailbox_bytes": 33}, "multiples of 32"),
        ({"slot_bytes": 32}, "a slot must hold"),
        ({"slot_bytes": 2**62}, "smaller than board_bytes"),
        ({"memory": memoryview(mmap.mmap(-1, 2**16))[8:]}, "aligned"),
        ({"first_round": 2**32 - 2}, "before the counter wraps"),
    ],
)
def test_a_board_that_cannot_work_is_refused(changes, message):
    usual = {"rank": 0, "names": (0, 1), "hooks": None, "mailbox_bytes": 64, "slot_bytes": 64}
    with pytest.raises(ValueError, match=message):
        shm.Exchange(**{"memory": mmap.mmap(-1, 2**16), **usual, **changes})


@pytest.mark.parametrize("sizes", [(0, 64, 64), (513, 64, 64), (2, -64, 64), (2, 64, 2**62)])
def test_board_bytes_refuses_nonsense(sizes):
    with pytest.raises(ValueError, match="1 to 512 ranks"):
        shm.board_bytes(*sizes)
