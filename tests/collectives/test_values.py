"""Calls on plain values, receives with any tag, probing, and waiting for several works."""

import functools
import math
import operator
import threading
import time
from fractions import Fraction

import numpy as np
import pytest

import zmqdist as dist
from tests.collectives.scenarios import assert_same, noise
from tests.jobs import TRANSPORTS, needs, on_each_rank
from zmqdist import ReduceOp

MIXTURES = [
    [1, 2, 3],
    [0.1, 1e17, -1e17],  # the order matters
    [2**70, True, 0.5],
    [1, Fraction(1, 3), np.float32(2)],
    ["a", "b" * 20_000, "c"],
    [[1], [np.arange(3).tolist()] * 300, []],
]


@on_each_rank(3, TRANSPORTS)
def test_values_of_any_mixture_of_types_are_reduced_in_rank_order(rank, size):
    for values in MIXTURES:
        op = operator.add if type(values[0]) is list else ReduceOp.SUM
        expected = functools.reduce(operator.add, values)
        result = dist.all_reduce_value(values[rank], op)
        assert (result, type(result)) == (expected, type(expected))
        assert dist.all_gather_values(values[rank]) == values
        assert dist.broadcast_value(values[rank], 1) == values[1]
    assert dist.all_reduce_value(str(rank), lambda a, b: f"({a}{b})") == "((01)2)"
    assert_same(dist.all_reduce_value(np.full(5000, rank)), np.full(5000, 3))
    with pytest.raises(dist.MismatchError, match=r"rank 2 called all_reduce_value\(op=MAX\)"):
        dist.all_reduce_value(1, "max" if rank == 2 else ReduceOp.SUM)


@on_each_rank(3)
def test_every_reduce_op_means_for_values_what_it_does_for_arrays(rank, size):
    for op in list(ReduceOp)[: ReduceOp.PREMUL_SUM]:
        array = np.array([[7, 14, 6][rank], -rank], float if op is ReduceOp.AVG else int)
        first, whole = dist.all_reduce_value(array[0].item(), op), dist.all_reduce_value(array, op)
        dist.all_reduce(array, op)
        assert first == array[0] and whole.tolist() == array.tolist()
    for op in (ReduceOp.MIN, ReduceOp.MAX):
        assert all(
            math.isnan(dist.all_reduce_value(math.nan if rank == r else 1, op)) for r in (0, 2)
        )


@on_each_rank(3, TRANSPORTS)
def test_values_are_gathered_and_scattered(rank, size):
    for values in MIXTURES:
        assert dist.gather_values(values[rank], 2) == (values if rank == 2 else None)
        assert dist.scatter_values(values if rank == 1 else None, 1) == values[rank]
    with pytest.raises(ValueError, match="2 objects for 3 ranks"):
        dist.scatter_values([1, 2], rank)


@on_each_rank(2, TRANSPORTS)
def test_any_tag_takes_values_and_arrays_in_the_order_sent(rank, size):
    messages = [(5, None), (0, noise(9)), (9, {"a": noise(300_000)}), (5, noise(70_000)), (1, b"")]
    if rank == 1:
        dist.send_object_list(["apart"], 0)
        for tag, item in messages * 2:
            (dist.send if isinstance(item, np.ndarray) else dist.send_value)(item, 0, tag=tag)
        return
    for probing in (True, False):
        for tag, item in messages:
            if probing:
                assert dist.probe() == dist.probe(1, tag=tag, timeout=0) == (1, tag)
            if isinstance(item, np.ndarray):
                assert dist.recv(got := np.empty_like(item), tag=None) == 1
            else:
                got = dist.recv_value(1, tag=None)
            np.testing.assert_equal(got, item)
    assert dist.probe(timeout=0) is dist.probe(1, timeout=0.01) is None
    assert dist.recv_object_list(objects := [None]) == 1 and objects == ["apart"]


@on_each_rank(3, TRANSPORTS)
def test_a_message_goes_to_the_earliest_receive_that_matches_it(rank, size):
    patterns = [(2, 4), (None, 3), (1, None), (None, None), (1, 4), (None, 4)]
    inbox = np.zeros((len(patterns), 1), int)
    if rank == 0:
        works = [dist.irecv(row, s, tag=t) for row, (s, t) in zip(inbox, patterns, strict=True)]
    dist.barrier()
    for number, tag in enumerate([[], [4, 4, 4, 3, 4], [4]][rank]):
        dist.send(np.array([10 * rank + number]), 0, tag=tag)
    if rank == 0:
        dist.wait_all(works)
        assert inbox[:, 0].tolist() == [20, 13, 10, 11, 12, 14]


@on_each_rank(2, TRANSPORTS)
def test_an_array_and_an_object_do_not_pass_for_each_other(rank, size):
    dist.send(np.ones(5, np.uint8), 1 - rank)
    dist.send_value(1, 1 - rank)
    dist.send_value("next", 1 - rank)
    with pytest.raises(dist.MismatchError, match=r"sent an array .* with recv$"):
        dist.recv_value()
    with pytest.raises(dist.MismatchError, match=r"sent an object .* with recv_value"):
        dist.recv(np.ones(5, np.uint8))
    assert dist.recv_value() == "next"


@on_each_rank(3, TRANSPORTS)
def test_what_a_live_rank_has_sent_is_received_after_the_group_has_failed(rank, size):
    group = dist.new_group()
    if rank == 1:
        if zmq := group._member.communicator._zmq:  # whose payloads may come well after the header
            send = zmq.send_message
            zmq.send_message = lambda to, serial, payload: threading.Timer(
                0.1, send, (to, serial, payload.copy())
            ).start()
        dist.send_value("first", 0, group, tag=3)
        dist.send(np.arange(2), 0, group)
    elif rank == 2:
        group._member.abort()
    dist.barrier()
    if rank == 0:
        with pytest.raises(dist.PeerFailedError):
            dist.send(np.ones(1), 2, group) or dist.recv(np.ones(1), 2, group)
        assert dist.recv(array := np.zeros(2, int), 1, group) == 1 and array[1] == 1
        assert dist.probe(group=group) == (1, 3) and dist.recv_value(1, group, 3) == "first"
        for call in (dist.recv_value, dist.probe):
            with pytest.raises(dist.PeerFailedError, match="rank 2"):
                call(1, group)


@on_each_rank(2, TRANSPORTS)
def test_wait_any_finds_the_work_that_is_done_in_one_group_or_several(rank, size):
    for other in (None, dist.new_group()):
        if rank == 0:
            works = [dist.irecv(np.ones(1), 1), dist.irecv(np.ones(1), 1, other, tag=1)]
            for wait in (dist.wait_any, dist.wait_all):
                with pytest.raises(dist.DistTimeoutError, match=r"after 0\.02 s"):
                    wait(works, timeout=0.02)
        dist.barrier()
        if rank == 1:
            time.sleep(0.02)
            dist.send(np.ones(1), 0, other, tag=1)
        else:
            assert dist.wait_any(works) == 1 and not works[0].is_completed()
        dist.barrier()
        if rank == 1:
            dist.send(np.ones(2), 0)
        else:
            for wait in (dist.wait_all, dist.wait_any):
                with pytest.raises(dist.MismatchError):
                    wait(works)


@on_each_rank(2)
def test_a_probe_on_another_thread_does_not_take_the_message(rank, size):
    found = []
    probes = [threading.Thread(target=lambda: found.append(dist.probe())) for _ in range(2)]
    for thread in probes:
        thread.start()
    dist.send_value(noise(3_000_000), 1 - rank, tag=2)
    for thread in probes:
        thread.join()
    assert found == [(1 - rank, 2)] * 2
    assert_same(dist.recv_value(tag=None), noise(3_000_000))


def check_rows_stand_for_lists(rank, zeros):
    table, column = zeros((3, 2)), zeros((3,))
    dist.all_gather(table, zeros((2,)) + rank)
    dist.all_gather(column, zeros((1,)) + rank)
    assert table.T.tolist() == [column.tolist()] * 2 == [[0, 1, 2]] * 2
    dist.scatter(mine := zeros((2,)), 10 * table if rank == 1 else None, src=1)
    dist.gather(mine, table.T.T if rank == 0 else None)
    assert table[:, 1].tolist() == ([0, 10, 20] if rank == 0 else [0, 1, 2])
    with pytest.raises(ValueError, match=r"\[2, 3\], but needs one row for each of 3 ranks"):
        dist.all_gather(table.T, mine)


@on_each_rank(3)
def test_the_rows_of_an_array_may_stand_for_a_list(rank, size):
    check_rows_stand_for_lists(rank, np.zeros)


@needs("torch")
@on_each_rank(3)
def test_the_rows_of_a_tensor_may_stand_for_a_list(rank, size):
    import torch

    check_rows_stand_for_lists(rank, torch.zeros)


@on_each_rank(4)
def test_groups_are_split_by_ranks_within_the_parent(rank, size):
    parent = dist.new_group([3, 1, 2], sort_ranks=False)
    if rank:
        part = dist.split_group(parent, [[2, 0]])
        assert (part and dist.all_gather_values(rank, part)) == (None if rank == 1 else [3, 2])
    own, every = dist.new_subgroups_by_enumeration([[0, 2], [1]])
    assert (own and dist.all_gather_values(rank, own), len(every)) == (
        [[0, 2], [1], [0, 2], None][rank],
        2,
    )
    for wrong in (None, [], [[0], []], [[0, 1], [1]], [[4]]):
        with pytest.raises(ValueError, match="split_ranks"):
            dist.split_group(None, wrong)


@on_each_rank(2)
def test_errors_point_to_the_cure(rank, size):
    a, other = np.ones(3), 1 - rank
    for call, error, cure in [
        (lambda: dist.all_reduce(a @ a), ValueError, "use all_reduce_value"),
        (lambda: dist.all_reduce(1.5), TypeError, "use all_reduce_value"),
        (lambda: dist.send({"a": a}, other), TypeError, "use send_value"),
        (lambda: dist.broadcast([1], 0), TypeError, "use broadcast_value"),
        (lambda: dist.send(a, other, 7), TypeError, r"did you mean tag=7\?"),
        (lambda: dist.recv_value(other, 7), TypeError, r"did you mean tag=7\?"),
        (lambda: dist.isend(a, other, tag=None), TypeError, "only a receive"),
        (lambda: dist.wait_any([a]), TypeError, "expected Work"),
    ]:
        with pytest.raises(error, match=cure):
            call()
    for call, named in [
        (lambda group: dist.recv_object_list([None], 1, group), "recv of objects on"),
        (lambda group: dist.recv_value(1, group, None), "recv with any tag on"),
        (lambda group: dist.probe(1, group), "probe with any tag on"),
    ]:
        group = dist.new_group()
        group._member.communicator.detector.seconds = 0.05
        if rank == 0:
            with pytest.raises(dist.DistTimeoutError, match=named):
                call(group)
