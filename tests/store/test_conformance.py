"""What every kind of store does. A kind joins with a line in `KINDS`."""

import enum
import time
from datetime import timedelta

import pytest

import zmqdist as dist


def test_a_fresh_store_has_no_keys(pair):
    store, _ = pair
    assert isinstance(store, dist.Store)
    assert (store.num_keys(), store.list_keys(), store.queue_len("q")) == (0, [], 0)
    assert store.check([]) is True
    assert store.multi_get([]) == []


def test_text_and_bytes_go_in_and_bytes_come_out(pair):
    one, other = pair
    name = enum.Enum("Name", {"EPOCH": "epoch"}, type=str)
    one.set("clé", "värde")
    one.set(b"binary", bytes(range(256)))
    one.set("", "")
    one.set(name.EPOCH, bytearray(b"3"))
    assert other.get("clé".encode()) == "värde".encode()
    assert other.multi_get(["epoch", "", "binary"]) == [b"3", b"", bytes(range(256))]
    assert type(other.get("epoch")) is bytes
    assert sorted(other.list_keys()) == ["", "binary", "clé", "epoch"]


def test_append_starts_from_nothing(pair):
    one, other = pair
    one.append("log", "a")
    other.append("log", b"bc")
    assert one.get("log") == b"abc"


def test_add_keeps_decimal_text(pair):
    one, other = pair
    assert (one.add("n", 5), other.add("n", -12), one.get("n")) == (5, -7, b"-7")
    one.set("n", "40")
    assert other.add("n", 2) == 42


@pytest.mark.parametrize("value", [b"12abc", b"", str(2**63 - 1).encode()])
def test_an_add_that_cannot_be_done_changes_nothing(pair, value):
    one, other = pair
    one.set("n", value)
    with pytest.raises(dist.DistStoreError, match="cannot add to '.*n'"):
        one.add("n", 1)
    assert one.get("n") == other.get("n") == value


def test_compare_set_returns_the_value_afterwards(pair):
    one, other = pair
    assert one.compare_set("k", "old", "new") == b"old"
    assert not other.check(["k"])
    assert one.compare_set("k", "", "first") == b"first"
    assert other.compare_set("k", "", "second") == b"first"
    assert other.compare_set("k", "first", "third") == b"third"


def test_delete_key_says_whether_the_key_existed(pair):
    one, other = pair
    one.multi_set(["a", "b"], ["1", "2"])
    assert other.delete_key("a") is True
    assert one.delete_key("a") is False
    assert (one.list_keys(), one.num_keys()) == (["b"], 1)


def test_reads_block_until_all_their_keys_are_there(pair, background):
    one, other = pair
    get, many = background(one.get, "b"), background(one.multi_get, ["b", "a"])
    wait = background(one.wait, ["a", "b"])
    other.set("a", "1")
    time.sleep(0.05)
    assert not (get.done() or many.done() or wait.done())
    other.set("b", "2")
    assert (get.result(), many.result(), wait.result()) == (b"2", [b"2", b"1"], None)


def test_a_timeout_lists_only_the_missing_keys(pair):
    store, _ = pair
    store.set("here", "")
    start = time.monotonic()
    with pytest.raises(dist.DistStoreError, match="timeout.*lost.*absent") as caught:
        store.wait(["lost", "here", "absent"], timedelta(milliseconds=50))
    assert time.monotonic() - start >= 0.05
    assert "here" not in str(caught.value)


def test_a_late_answer_to_a_timed_out_get_reaches_no_other_get(pair):
    one, other = pair
    impatient = one.clone()
    impatient.set_timeout(0.02)
    with pytest.raises(dist.DistStoreError, match="late"):
        impatient.get("late")
    other.multi_set(["late", "next"], ["stale", "own"])
    assert one.get("next") == b"own"


def test_a_clone_shares_contents_but_not_its_timeout_or_its_end(pair):
    store, _ = pair
    with store.clone() as clone:
        clone.set_timeout(timedelta(seconds=7))
        clone.set("k", "v")
        assert (store.timeout, clone.timeout) == (timedelta(seconds=20), timedelta(seconds=7))
    assert store.get("k") == b"v"


def test_a_timeout_of_zero_is_no_limit(pair, background):
    one, other = pair
    one.set_timeout(0)
    get = background(one.get, "k")
    time.sleep(0.05)
    other.set("k", "v")
    assert (get.result(), one.timeout) == (b"v", timedelta(0))


def test_queues_are_first_in_first_out(pair, background):
    one, other = pair
    for item in ("1", "", "3"):
        one.queue_push("q", item)
    assert (other.queue_len("q"), other.num_keys()) == (3, 0)
    assert [other.queue_pop("q") for _ in range(3)] == [b"1", b"", b"3"]
    with pytest.raises(dist.QueueEmptyError):
        other.queue_pop("q", block=False)
    pops = [background(store.queue_pop, "q") for store in pair * 2]
    for item in "abcd":
        one.queue_push("q", item)
    assert sorted(pop.result() for pop in pops) == [b"a", b"b", b"c", b"d"]


def test_a_pop_that_timed_out_takes_nothing(pair):
    one, other = pair
    one.set_timeout(0.02)
    with pytest.raises(dist.DistStoreError, match="timeout.*queue"):
        one.queue_pop("q")
    other.queue_push("q", "item")
    assert other.queue_pop("q", False) == b"item"


def test_nobody_passes_a_barrier_early_however_often_it_is_used(pair, background):
    def walk(store):
        for turn in range(5):
            store.add(f"came{turn}", 1)
            store.barrier("gate", 4)
            assert store.get(f"came{turn}") == b"4"

    for walker in [background(walk, store) for store in pair * 2]:
        walker.result()
    assert "gate" not in pair[0].list_keys()
    with pytest.raises(dist.DistStoreError, match="timeout.*lonely"):
        pair[0].barrier("lonely", 2, 0.02)


def test_eight_threads_share_a_client_while_one_blocks(pair, background):
    store, _ = pair
    blocked = background(store.get, "done")
    counters = [background(lambda: [store.add("n", 1) for _ in range(25)]) for _ in range(7)]
    assert sorted(n for counter in counters for n in counter.result()) == list(range(1, 176))
    assert not blocked.done()
    store.set("done", "yes")
    assert blocked.result() == b"yes"


def test_wrong_arguments_are_refused_and_change_nothing(pair):
    store, _ = pair
    for error, method, *arguments in [
        (TypeError, store.wait, "key"),
        (TypeError, store.check, b"key"),
        (TypeError, store.multi_set, ["a", "b"], "12"),
        (TypeError, store.multi_set, ["a", "b"], ["1", 2]),
        (TypeError, store.set, 1, "value"),
        (TypeError, store.set, "key", None),
        (TypeError, store.add, "key", 1.5),
        (TypeError, store.set_timeout, "3"),
        (ValueError, store.multi_set, ["a", "b"], ["1"]),
        (ValueError, store.set, b"\xff", "value"),
        (ValueError, store.set, "\ud800", "value"),
        (ValueError, store.add, "key", 2**63),
        (ValueError, store.barrier, "key", 0),
        (ValueError, store.barrier, "key", 2**70),
        (ValueError, store.wait, ["key"], -1),
    ]:
        with pytest.raises(error):
            method(*arguments)
    assert store.list_keys() == []


def test_oversized_keys_and_values_are_refused_by_name(pair):
    store, _ = pair
    with pytest.raises(ValueError, match="'weights'.*128 MiB"):
        store.set("weights", bytes(2**27 + 1))
    with pytest.raises(ValueError, match="ééé.*64 KiB"):
        store.set("é" * (2**15 + 1), "")
    assert store.list_keys() == []


def test_a_prefix_is_joined_with_a_slash():
    inner = dist.HashStore()
    store = dist.PrefixStore("job", inner)
    store.set("k", "v")
    inner.set("jobs", "another")
    assert (inner.get("job/k"), store.list_keys()) == (b"v", ["k"])
    assert store.underlying_store is inner
    with pytest.raises(TypeError, match="expected a store"):
        dist.PrefixStore("job", {})
