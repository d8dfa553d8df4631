"""Which transport a payload takes, and what `transport_stats` says about it."""

import numpy as np
import pytest

import shm
import zmqdist as dist
from tests.collectives.array_cases import OPERATIONS, Case
from tests.jobs import on_new_ranks
from zmqdist.process_group.options import Options
from zmqdist.transports import tuning


def counted(call):
    """The transport that a call took, and the bytes that were put down to it."""
    before = dist.transport_stats()
    call()
    after = dist.transport_stats()
    (name,) = (name for name in after if after[name] != before[name])
    assert after[name]["calls"] == before[name]["calls"] + 1
    return name, after[name]["bytes"] - before[name]["bytes"]


def transport_of(operation, size, **details):
    return counted(Case(operation, (size,), "uint8", **details).check)[0]


def test_by_default_small_payloads_take_the_mailbox_and_large_ones_the_segment():
    def rank():
        assert dist.transport_stats() == {
            name: {"calls": 0, "bytes": 0}
            for name in ("zmq", "mailbox", "segment", "direct", "cma")
        }
        mailbox = dist.group.WORLD._member.communicator.sizes.mailbox
        for operation in OPERATIONS:
            shared_by_two_peers = "scatter" in operation or "to_all" in operation
            limit = mailbox // 2 if shared_by_two_peers else mailbox
            assert transport_of(operation, limit) == "mailbox", operation
            assert transport_of(operation, limit + 1) == "segment", operation
        return [
            counted(dist.barrier),
            counted(lambda: dist.broadcast(np.zeros(100), 1)),
            counted(lambda: dist.all_gather_single(np.zeros(30_000), np.zeros(10_000))),
        ]

    assert on_new_ranks(3, rank) == [[("mailbox", 0), ("mailbox", 800), ("segment", 80_000)]] * 3


@pytest.mark.parametrize(("setting", "above"), [("64KiB", "segment"), (" 0.5 k ", "mailbox")])
def test_the_threshold_sends_smaller_payloads_through_zeromq(setting, above, monkeypatch):
    def rank():
        threshold = {"segment": 65536, "mailbox": 512}[above]
        for operation in OPERATIONS:
            assert transport_of(operation, threshold - 1) == "zmq", operation
            assert transport_of(operation, threshold) == above, operation
        return transport_of("all_gather", threshold // 8, uneven=True)  # the largest piece decides

    monkeypatch.setenv("ZMQDIST_SHM_THRESHOLD", setting)
    assert on_new_ranks(3, rank) == [above] * 3


def test_the_argument_wins_over_the_environment(monkeypatch):
    def rank():
        dist.destroy_process_group()
        dist.init_process_group(shm_threshold="1 kB")
        return transport_of("all_reduce", 999), transport_of("all_reduce", 1000)

    monkeypatch.setenv("ZMQDIST_SHM_THRESHOLD", "1GiB")
    assert dist.launch(rank, 2) == [("zmq", "mailbox")] * 2


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        *[(text, 65536) for text in ("65536", "64KiB", "64 kib", "64k", "64K", "65_536", "64Ki")],
        *[(65536, 65536), (np.int64(65536), 65536), (1e6, 10**6), ("1e6", 10**6)],
        *[("1MB", 10**6), ("1.5 MiB", 3 << 19), ("2G", 2**31), ("0", 0), ("512 bytes", 512)],
    ],
)
def test_a_threshold_is_read_as_people_type_it(typed, size, monkeypatch):
    assert Options(shm_threshold=typed).threshold == size
    monkeypatch.setenv("ZMQDIST_SHM_THRESHOLD", f" {typed}\n")
    assert Options().threshold == size


@pytest.mark.parametrize("typed", ["lots", "-1", -1, "64 KiBs", "1,5M", True, "nan"])
def test_an_unreadable_threshold_is_refused_with_an_example(typed, monkeypatch):
    with pytest.raises(ValueError, match="shm_threshold must be a size such as"):
        dist.init_process_group(shm_threshold=typed)
    monkeypatch.setenv("ZMQDIST_SHM_THRESHOLD", str(typed))
    with pytest.raises(ValueError, match="ZMQDIST_SHM_THRESHOLD must be a size such as"):
        dist.init_process_group()


def test_a_blank_variable_means_the_default(monkeypatch):
    monkeypatch.setenv("ZMQDIST_SHM_THRESHOLD", " ")
    assert Options().threshold == tuning.DEFAULT_THRESHOLD


@pytest.mark.parametrize("free", [0, 2**16, 2**26, 2**40])
def test_the_table_gives_every_group_sizes_that_the_core_takes(free):
    for ranks in range(1, shm.MAX_RANKS + 1):
        for earlier_groups in (0, 1, 5, 100):
            sizes = tuning.sizes_for(ranks, 0, tuning.budget_for(ranks, earlier_groups, free))
            assert sizes.slot >= max(sizes.mailbox, 32 * ranks)
            assert sizes.mailbox >= 1024  # a mismatch is described through it
            assert sizes.mailbox % 32 == sizes.slot % 32 == 0
