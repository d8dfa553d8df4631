"""Collectives on Python objects."""

import threading

import numpy as np
import pytest

import zmqdist as dist
from tests.collectives.scenarios import assert_same, noise
from tests.jobs import TRANSPORTS, on_each_rank

KINDS = range(5)


def value_of(kind, owner):
    """Nothing, a small pickle, a large one, and arrays that differ in number and size by rank."""
    arrays = [noise(5000 * (index + owner), index) for index in range(owner + 2)]
    return [None, {"rank": owner}, "x" * 70_000 + str(owner), arrays, [noise(1_200_000, owner)]][
        kind
    ]


def assert_equal(actual, expected):
    np.testing.assert_equal(actual, expected)


@on_each_rank(4, TRANSPORTS)
def test_every_call_moves_objects_of_any_size(rank, size):
    for members in (range(size), [3, 1], [2]):
        group = dist.new_group(members, sort_ranks=False)
        if rank in members:
            for kind in KINDS:
                _use_every_call(group, list(members), rank, kind)


def _use_every_call(group, members, rank, kind):
    root, last = members[-1], len(members) - 1
    values = [value_of((kind + index) % len(KINDS), owner) for index, owner in enumerate(members)]
    own = values[group.rank()]
    assert_equal(dist.all_gather_values(own, group), values)
    assert_equal(dist.broadcast_value(own, root, group), values[-1])

    dist.all_gather_object(found := [0] * len(members), own, group)
    assert_equal(found, values)
    dist.broadcast_object_list(found := [own, rank], group=group, group_src=last)
    assert_equal(found, [values[-1], root])
    assert rank != root or found[0] is own
    dist.gather_object(own, found := [0] * len(members) if rank == root else None, root, group)
    assert_equal(found, values if rank == root else None)
    dist.scatter_object_list(found := [0], values if rank == root else None, root, group)
    assert_equal(found, [own])
    if last and rank == root:
        dist.send_object_list([own, rank], group=group, group_dst=0)
    elif last and rank == members[0]:
        found = [0, 0]
        assert dist.recv_object_list(found, group=group) == root
        assert_equal(found, [values[-1], root])


@on_each_rank(4, TRANSPORTS)
def test_results_are_private_and_writable(rank, size):
    for length in (10, 100_000):
        for writable in (True, False):
            array = noise(length)
            array.flags.writeable = writable
            results = [dist.broadcast_value(array), *dist.all_gather_values(array)]
            for index, result in enumerate(results):
                result += index + rank
            dist.barrier()
            for index, result in enumerate(results):
                assert_same(result, noise(length) + np.uint8(index + rank))
            assert_same(array, noise(length))


@on_each_rank(4, TRANSPORTS)
def test_only_a_views_own_elements_are_sent(rank, size):
    def sent():
        return sum(row["bytes"] for row in dist.transport_stats().values())

    whole = np.arange(1_000_000)
    before = sent()
    assert_same(dist.broadcast_value({"view": whole[::100]})["view"], whole[::100])
    assert 80_000 <= sent() - before < 82_000


@on_each_rank(4, TRANSPORTS)
def test_an_object_that_cannot_be_pickled_raises_everywhere(rank, size):
    value = [noise(9000), threading.Lock() if rank == 2 else None]
    for call in (
        lambda: dist.all_gather_values(value),
        lambda: dist.broadcast_value(value, 2),
        lambda: dist.all_gather_object([None] * size, value),
        lambda: dist.broadcast_object_list(value, 2),
        lambda: dist.gather_object(value, None if rank else [None] * size),
        lambda: dist.scatter_object_list([None], [1, value, 2, 3], 2),
    ):
        with pytest.raises(dist.DistBackendError, match=r"rank 2 could not pickle.*lock"):
            call()
    if rank in (1, 2):
        with pytest.raises(dist.DistBackendError, match=r"rank 2 could not pickle.*lock"):
            dist.send_object_list(value, 1) if rank == 2 else dist.recv_object_list(value, 2)


class _FailsOnRankOne:
    def __reduce__(self):
        return (lambda: 1 // (dist.get_rank() - 1)), ()


@on_each_rank(4, TRANSPORTS)
def test_an_object_that_cannot_be_unpickled_troubles_only_that_rank(rank, size):
    value = [_FailsOnRankOne(), noise(9000)]
    if rank == 1:
        with pytest.raises(ZeroDivisionError):
            dist.broadcast_value(value)
    else:
        assert dist.broadcast_value(value)[0] == 1 // (rank - 1)


@on_each_rank(4, TRANSPORTS)
def test_calls_that_differ_are_refused(rank, size):
    for call in (
        lambda: dist.broadcast_value(1, src=rank % 2),
        lambda: dist.broadcast_object_list([None] * (1 + rank % 2)),
        lambda: dist.all_gather_values(1) if rank else dist.all_reduce(np.zeros(1)),
    ):
        with pytest.raises(dist.MismatchError):
            call()
    if rank == 0:
        dist.send_object_list([1, noise(9000)], 1)
    elif rank == 1:
        with pytest.raises(dist.MismatchError, match="sent 2 objects"):
            dist.recv_object_list([None], 0)
    for error, call in [
        (ValueError, lambda: dist.all_gather_object([None], 1)),
        (TypeError, lambda: dist.broadcast_object_list((1, 2))),
        (ValueError, lambda: dist.broadcast_value(1, src=size)),
        (ValueError, lambda: dist.gather_object(1, None, rank)),
        (ValueError, lambda: dist.scatter_object_list([None], [1], rank)),
    ]:
        with pytest.raises(error):
            call()


@on_each_rank(4, TRANSPORTS)
def test_pickles_around_the_size_of_a_mailbox_arrive(rank, size):
    mailbox = dist.group.WORLD._member.communicator.sizes.mailbox
    for length in range(mailbox - 22, mailbox - 3):
        assert dist.broadcast_value(noise(length).tobytes()) == noise(length).tobytes()


@on_each_rank(4, TRANSPORTS)
def test_closures_travel(rank, size):
    assert [f(10) for f in dist.all_gather_values(lambda x: x + rank)] == [10, 11, 12, 13]
