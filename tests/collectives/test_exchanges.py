"""`sendrecv`, the peer that does not exist, and objects that move without blocking."""

import os
import threading

import numpy as np
import pytest

import zmqdist as dist
from tests.jobs import TRANSPORTS, on_each_rank, on_new_ranks
from zmqdist import PROC_NULL


@on_each_rank(3, TRANSPORTS)
def test_a_ring_passes_arrays_on_even_in_place(rank, size):
    left, right = (rank - 1) % size, (rank + 1) % size
    for count in (0, 1, 300, 70_000):
        own, expected = np.arange(count) + rank, np.arange(count) + left
        assert dist.sendrecv(own, right, inbox := np.empty_like(own), left) == left
        assert dist.sendrecv(own, right, own, tag=3) == left
        assert (inbox == expected).all() and (own == expected).all()
        grid = np.stack([np.arange(count) + rank] * 2, axis=1)
        dist.sendrecv(grid[:, 0], right, grid[::-1, 0], left)
        assert (grid[::-1, 0] == expected).all() and (grid[:, 1] == np.arange(count) + rank).all()
        line = np.arange(count + 1)
        dist.sendrecv(line[:-1], rank, line[1:], rank)
        assert (line[1:] == np.arange(count)).all()


@on_each_rank(2)
def test_sendrecv_pairs_with_the_other_calls_and_checks_as_they_do(rank, _):
    if rank == 1:
        dist.send(np.ones(2), 0)
        dist.recv(inbox := np.empty(3), 0)
        dist.send(inbox + 1, 0)
        dist.recv(inbox, 0)
        assert (inbox == 7).all()
        return
    with pytest.raises(ValueError, match="read-only"):
        dist.sendrecv(np.ones(3), 1, np.broadcast_to(0.0, 3), 1)
    with pytest.raises(dist.MismatchError):
        dist.sendrecv(np.full(3, 5.0), 1, inbox := np.zeros(3), 1)
    dist.sendrecv(np.full(3, 7.0), 1, inbox, 1)
    assert (inbox == 6).all()


def test_sendrecv_and_irecv_value_name_a_peer_that_has_died():
    def rank():
        if dist.get_rank() == 1:
            os._exit(0)
        for call in (
            lambda: dist.sendrecv(np.ones(10**6), 1, np.ones(1), 1),
            lambda: dist.irecv_value(1).result(),
        ):
            with pytest.raises(dist.PeerFailedError) as caught:
                call()
            assert list(caught.value.ranks) == [1]
        print("both named")

    with pytest.raises(dist.ProcessFailedError) as failure:
        on_new_ranks(2, rank)
    assert failure.value.rank == 1


@on_each_rank(3)
def test_the_edges_of_a_stencil_have_no_neighbour(rank, size):
    left, right = rank - 1 if rank else PROC_NULL, rank + 1 if rank + 1 < size else PROC_NULL
    line = np.array([-1, rank, -1])
    assert dist.sendrecv(line[1:2], right, line[:1], left) == left
    ops = [dist.P2POp(dist.isend, line[1:2], left), dist.P2POp(dist.irecv, line[2:], right)]
    dist.wait_all(dist.batch_isend_irecv(ops))
    assert list(line) == [rank - 1, rank, rank + 1 if rank + 1 < size else -1]


@on_each_rank(1)
def test_every_message_call_returns_at_once_for_no_peer(rank, _):
    x, objects = np.ones(2), ["kept"]
    dist.send(x, PROC_NULL)
    dist.send_value("lost", np.int64(PROC_NULL))
    dist.send_object_list(objects, PROC_NULL)
    assert dist.recv(x, PROC_NULL) == dist.recv_object_list(objects, PROC_NULL) == PROC_NULL
    assert dist.recv_value(PROC_NULL) is dist.irecv_value(PROC_NULL).result() is None
    works = dist.isend(x, PROC_NULL), dist.irecv(x, group_src=PROC_NULL)
    assert all(work.is_completed() and work.get_future().done() for work in works)
    assert works[1].source_rank() == dist.probe(PROC_NULL).source == PROC_NULL
    assert (x == 1).all() and objects == ["kept"] and dist.probe(rank, timeout=0) is None
    for wrong in (lambda: dist.send(x, -1), lambda: dist.broadcast(x, PROC_NULL)):
        with pytest.raises(ValueError, match="is not in the group"):
            wrong()


@on_each_rank(3, TRANSPORTS)
def test_objects_are_shuffled(rank, size):
    def part(source, target):
        return {"route": (source, target), "rows": np.arange(source * target * 9000)}

    assert dist.all_to_all_values(f"{rank}{to}" for to in range(size)) == [
        f"{source}{rank}" for source in range(size)
    ]
    for source, got in enumerate(dist.all_to_all_values([part(rank, to) for to in range(size)])):
        np.testing.assert_equal(got, part(source, rank))
    with pytest.raises(ValueError, match="2 objects for 3 ranks"):
        dist.all_to_all_values([1, 2])
    with pytest.raises((dist.DistBackendError, TypeError), match="pickle"):
        dist.all_to_all_values([threading.Lock() if rank == 1 else 0] * size)
    with pytest.raises(dist.MismatchError):
        (dist.all_to_all_values if rank else dist.all_gather_values)([0] * size)


@on_each_rank(2, TRANSPORTS)
def test_objects_travel_in_order_as_they_were_when_sent(rank, _):
    other, things = 1 - rank, [[1], {"rows": np.arange(200_000)}, range(3)]
    receives = [dist.irecv_value(other) for _ in things]
    sends = [dist.isend_value(thing, other) for thing in things]
    things[0].clear()
    things[1]["rows"][:] = 0
    np.testing.assert_equal(
        [work.result() for work in receives], [[1], {"rows": np.arange(200_000)}, range(3)]
    )
    assert receives[1].result() is receives[1].result() is receives[1].get_future().wait()
    assert receives[0].source_rank() == other
    dist.wait_all(sends)
    dist.send(np.ones(2), other)
    with pytest.raises(dist.MismatchError):
        dist.irecv_value().result()


@on_each_rank(2, TRANSPORTS)
def test_probe_says_enough_to_make_the_array(rank, _):
    for dtype in ("float32", "int16", "M8[ms]", "U3", "bool"):
        sent = np.arange(12).astype(dtype)
        dist.send(sent.reshape(3, 4), 1 - rank, tag=5)
        found = dist.probe()
        assert tuple(found) == (1 - rank, 5) and (found.size, found.dtype) == (12, dtype)
        dist.recv(inbox := np.empty(found.size, found.dtype), found.source, tag=found.tag)
        assert (inbox == sent).all()
    with pytest.raises(AttributeError, match="`size`"):
        _ = found.count
    dist.send_value([1, 2], 1 - rank)
    assert (dist.probe().size, dist.probe().dtype, dist.recv_value()) == (1, object, [1, 2])
