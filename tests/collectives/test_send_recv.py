"""Sends and receives from one thread of each rank."""

import time

import numpy as np
import pytest

import zmqdist as dist
from tests.collectives.scenarios import (
    assert_receives,
    assert_same,
    noise,
)
from tests.jobs import TRANSPORTS, needs, on_each_rank
from tests.polling import eventually
from zmqdist.transports.tuning import ZMQ_CHUNK


@on_each_rank(2, TRANSPORTS)
def test_sizes_around_every_edge_arrive_whole(rank, size):
    table = dist.group.WORLD._member.communicator.sizes
    edges = {
        64,
        table.eager_limit,
        table.eager_ring,
        table.bulk_ring,
        2 * table.bulk_ring,
        ZMQ_CHUNK,
    }
    lengths = [edge + step for edge in sorted(edges) for step in (-64, -33, -32, -31, -1, 0, 1)]
    for index, length in enumerate(lengths * 2):
        if rank == index // len(lengths):
            dist.send(noise(length, index), 1 - rank)
        else:
            assert_receives(noise(length, index), 1 - rank)


@on_each_rank(2, TRANSPORTS)
def test_tags_are_received_in_any_order_and_each_in_its_own(rank, size):
    lengths = {0: 8, 5: 300_000, 2**62: 0, 7: 3000}
    messages = [(tag, turn, n) for turn in range(3) for tag, n in lengths.items()]
    if rank == 0:
        for tag, turn, length in messages:
            dist.send(noise(length, turn), 1, tag=tag)
    else:
        for tag, turn, length in sorted(messages, key=lambda m: (-m[0], m[1])):
            assert_receives(noise(length, turn), 0, tag)


@on_each_rank(2, TRANSPORTS)
def test_another_size_or_dtype_is_refused_and_the_next_message_arrives(rank, size):
    for count in (4, 50_000):
        for wrong in (np.arange(count + 1.0), np.arange(count), np.arange(count).view("M8[s]")):
            if rank == 0:
                dist.send(wrong, 1)
                dist.send(noise(count), 1)
                continue
            array = np.full(count, -1.0)
            with pytest.raises(dist.MismatchError, match=rf"0 sent {wrong.size} .*\[{count}\]"):
                dist.recv(array, 0)
            assert_same(array, np.full(count, -1.0))
            assert_receives(noise(count), 0)


@on_each_rank(2, TRANSPORTS)
def test_views_and_odd_dtypes_move_exactly(rank, size):
    for view in (np.transpose, np.flip, lambda a: a[::3, 1::2], lambda a: a[:0], lambda a: a[:1]):
        for rows in (4, 3000):
            source = np.arange(rows * 6).reshape(rows, 6)
            if rank == 0:
                dist.send(view(source), 1)
                continue
            target, expected = -source, -source
            view(expected)[...] = view(source)
            dist.recv(view(target), 0)
            assert_same(target, expected)
    unaligned = noise(81)[1:].view("i8")
    dtypes = ("?", "i2", ">i4", "c8", "f2", "M8[D]", "S3", "i1,f8")
    for array in (np.array(2.5), unaligned, *(np.arange(9).astype(each) for each in dtypes)):
        dist.send(array, 1) if rank == 0 else assert_receives(array, 0)


@on_each_rank(2, TRANSPORTS)
def test_an_array_may_be_overwritten_as_soon_as_send_returns(rank, size):
    for length in (1000, 100_000, 10_000_000):
        array = noise(length)
        if rank == 0:
            dist.send(array, 1)
            array[:] = 0
        else:
            time.sleep(0.03)
            assert_receives(array, 0)


@on_each_rank(2, TRANSPORTS)
def test_both_ranks_may_send_first(rank, size):
    for lengths in ([8], [40] * 1500, [3_000_000]):
        for index, length in enumerate(lengths):
            dist.send(noise(length, rank, index), 1 - rank)
        for index, length in enumerate(lengths):
            assert_receives(noise(length, 1 - rank, index), 1 - rank)


@on_each_rank(2, TRANSPORTS)
def test_a_sender_gets_only_so_far_ahead(rank, size):
    array, side = noise(ZMQ_CHUNK // 4), dist.new_group()
    if rank == 0:
        works = [dist.isend(array, 1) for _ in range(20)]
        assert not works[-1].is_completed()
    dist.barrier(side)  # a wait on the same group would take the messages in
    for index in range(20):
        works[index].wait() if rank == 0 else assert_receives(array, 0)


@on_each_rank(2, TRANSPORTS)
def test_polling_alone_completes_both_ends(rank, size):
    for length in (8, 2_000_000):
        array = noise(length) if rank == 0 else np.zeros(length, np.uint8)
        time.sleep(0.02 * (1 - rank))
        work = dist.isend(array, 1) if rank == 0 else dist.irecv(array, 0)
        eventually(work.is_completed)
        assert work.is_success()
        assert_same(array, noise(length))


@on_each_rank(2, TRANSPORTS)
def test_a_receive_outlives_a_wait_that_timed_out(rank, size):
    array = np.zeros(5, np.uint8)
    if rank == 1:
        work = dist.irecv(array, 0)
        with pytest.raises(dist.DistTimeoutError, match="recv with tag 0") as caught:
            work.wait(0.02)
        assert caught.value.ranks == [0]
    dist.barrier()
    if rank == 0:
        dist.send(noise(5), 1)
    else:
        assert work.result()[0] is array
        assert_same(array, noise(5))


@on_each_rank(2, TRANSPORTS)
def test_a_rank_may_isend_to_itself(rank, size):
    for length in (3, 2_000_000):
        work = dist.isend(noise(length), rank)
        assert_receives(noise(length), rank)
        assert work.wait()


@on_each_rank(2, TRANSPORTS)
def test_wrong_arguments_send_nothing(rank, size):
    array, peer = np.zeros(3), 1 - rank
    good = dist.P2POp(dist.isend, array, peer)
    for error, call in [
        (ValueError, lambda: dist.send(array, rank)),
        (ValueError, lambda: dist.send(array, 2)),
        (ValueError, lambda: dist.send(array)),
        (ValueError, lambda: dist.send(array, peer, group_dst=peer)),
        (ValueError, lambda: dist.send(array, peer, tag=-1)),
        (ValueError, lambda: dist.send(array, peer, tag=2**63)),
        (TypeError, lambda: dist.send(array, peer, tag=1.5)),
        (TypeError, lambda: dist.send([1.0], peer)),
        (TypeError, lambda: dist.send(np.array([None]), peer)),
        (ValueError, lambda: dist.recv(np.broadcast_to(array, (1, 3)), peer)),
        (ValueError, lambda: dist.P2POp(dist.send, array, peer)),
        (ValueError, lambda: dist.batch_isend_irecv([good, "other"])),
        (ValueError, lambda: dist.batch_isend_irecv([good, dist.P2POp(dist.irecv, array, 9)])),
    ]:
        with pytest.raises(error):
            call()
    dist.send(noise(7, rank), peer)
    assert_receives(noise(7, peer), peer)


@on_each_rank(4, TRANSPORTS)
def test_a_receive_from_anybody_names_the_sender(rank, size):
    for tag, length in enumerate((8, 200_000)):
        if rank:
            dist.send(noise(length, rank), 0, tag=tag)
            continue
        arrays = np.zeros((3, length), np.uint8)
        work = dist.irecv(arrays[0], tag=tag)
        others = [dist.recv(array, tag=tag) for array in arrays[1:]]
        work.wait()
        senders = [work.source_rank(), *others]
        assert sorted(senders) == [1, 2, 3]
        assert_same(arrays, np.stack([noise(length, sender) for sender in senders]))


@on_each_rank(4, TRANSPORTS)
def test_a_receive_from_anybody_takes_the_senders_in_turn(rank, size):
    array, group = np.zeros(1), dist.new_group()
    for _ in range(2 if rank else 0):
        dist.send(array, 0, group)
    dist.barrier()
    if rank == 0:
        senders = [dist.recv(array, group=group) for _ in range(6)]
        assert sorted(senders[:3]) == sorted(senders[3:]) == [1, 2, 3]


@on_each_rank(4, TRANSPORTS)
def test_a_batch_passes_arrays_round_a_ring(rank, size):
    left, right = (rank - 1) % size, (rank + 1) % size
    for length in (1, 1_500_000):
        array = np.zeros(length, np.uint8)
        operations = [
            dist.P2POp(dist.isend, noise(length, rank), right),
            dist.P2POp(dist.irecv, array, group_peer=left),
        ]
        assert [work.wait() for work in dist.batch_isend_irecv(operations)] == [True, True]
        assert_same(array, noise(length, left))


@on_each_rank(4, TRANSPORTS)
def test_a_subgroup_has_its_own_messages_and_ranks(rank, size):
    group = dist.new_group([1, 3])
    if rank == 3:
        dist.send(noise(4, 0), 1)
        dist.send(noise(4, 1), group=group, group_dst=0)
        dist.send(noise(4, 2), 1, group)
    elif rank == 1:
        arrays = np.zeros((2, 4), np.uint8)
        assert dist.recv(arrays[0], group=group) == 3
        assert dist.recv(arrays[1], group=group, group_src=1) == 3
        assert_same(arrays, np.stack([noise(4, 1), noise(4, 2)]))
        assert_receives(noise(4, 0), 3)


@on_each_rank(4, TRANSPORTS)
def test_random_traffic_arrives_where_it_should(rank, size):
    for seed in range(6):
        plan = np.random.default_rng(seed)
        messages = [
            (*map(int, plan.permutation(size)[:2]), int(plan.integers(4)), int(length))
            for length in 2 ** plan.uniform(0, 18, 150)
        ]
        own = np.random.default_rng([seed, rank])
        tag_order = own.permutation(4)
        works, checks = [], []
        for index, (src, dst, tag, length) in enumerate(messages):
            if src == rank and own.random() < 0.3:
                dist.send(noise(length, index), dst, tag=tag)
            elif src == rank:
                works.append(dist.isend(noise(length, index), dst, tag=tag))
        for index, (src, dst, tag, length) in sorted(
            enumerate(messages), key=lambda entry: tag_order[entry[1][2]]
        ):
            if dst == rank and own.random() < 0.5:
                assert_receives(noise(length, index), src, tag)
            elif dst == rank:
                checks.append((np.zeros(length, np.uint8), noise(length, index)))
                works.append(dist.irecv(checks[-1][0], src, tag=tag))
        for work in works:
            work.wait()
        for array, expected in checks:
            assert_same(array, expected)
        dist.barrier()


@needs("torch", "ml_dtypes")
@on_each_rank(2)
def test_tensors_move_in_place(rank, size):
    import ml_dtypes
    import torch

    source = torch.arange(12.0).reshape(3, 4).bfloat16()
    if rank == 0:
        dist.send(torch.nn.Parameter(source).T, 1)
        dist.send(np.zeros(3, ml_dtypes.float8_e5m2), 1)
        return
    target = torch.nn.Parameter(torch.zeros_like(source))
    dist.recv(target.T, 0)
    assert torch.equal(target, source)
    with pytest.raises(dist.MismatchError, match="3 elements of another dtype"):
        dist.recv(np.zeros(3, np.uint8), 0)
