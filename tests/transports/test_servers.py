"""What matters on a large server, counted: rounds, and bytes that cross between NUMA nodes."""

import errno
import itertools
from unittest import mock

import numpy as np
import pytest

import shm
import zmqdist as dist
from tests.jobs import on_each_rank, options_for
from zmqdist.host import topology
from zmqdist.transports import shm as shm_transport


def group_on(nodes, **sizes):
    """As if each rank were bound to that node."""
    with mock.patch.object(topology, "node_of", lambda _: nodes[dist.get_rank()]):
        return dist.new_group(pg_options=options_for("segment", **sizes))


def noise(length, dtype, rank):
    return (np.random.default_rng(rank).standard_normal(length) * 100).astype(dtype)


@on_each_rank(6)
def test_results_have_the_same_bits_wherever_the_ranks_are(rank, size):
    layouts = [0] * 6, [0, 0, 0, 1, 1, 1], [0, 0, 1, 1, 2, 2], [0, 1, 1, 1, 2, 2]
    groups = [group_on(nodes, wide_slot=wide) for nodes in layouts for wide in (0, 8192)]
    kinds = [("f4", "sum"), ("f2", "avg"), ("f2", "sum"), ("i8", "bxor")]
    for length, (dtype, op) in itertools.product((600, 1025, 20_001), kinds):
        results = set()
        for root, group in enumerate(groups):
            everywhere, at_root, sent = (noise(length, dtype, rank) for _ in range(3))
            dist.all_reduce(everywhere, op, group)
            dist.reduce(at_root, root % size, op, group)
            dist.broadcast(sent, root % size, group)
            assert np.array_equal(sent, noise(length, dtype, root % size))
            kept = everywhere if rank == root % size else noise(length, dtype, rank)
            assert np.array_equal(at_root, kept)
            results.add(everywhere.tobytes())
        assert len(results) == 1
        if dtype == "f4":
            assert results == {sum(noise(length, dtype, r) for r in range(size)).tobytes()}


@on_each_rank(6)
def test_a_byte_crosses_to_each_other_node_once(rank, size):
    def crossings(call, *arguments):
        before = engine.bytes_from_other_nodes
        call(array, *arguments, group=group)
        return dist.all_reduce_value(engine.bytes_from_other_nodes - before) / array.nbytes

    for nodes, array in itertools.product((2, 3), (np.ones(30_000), dist.empty(30_000))):
        array[:] = 1
        group = group_on([r * nodes // size for r in range(size)])
        engine = group._member.engine
        assert crossings(dist.broadcast, 4) == nodes - 1
        assert crossings(dist.all_reduce) == 2 * (nodes - 1)  # there, and back
        assert crossings(dist.reduce, 5) == nodes - 1


@on_each_rank(4)
def test_each_rank_reserves_its_own_part_and_all_fall_back_together(rank, size):
    with mock.patch.object(
        shm.Segment, "reserve", autospec=True, side_effect=shm.Segment.reserve
    ) as spy:
        group = group_on([0, 0, 1, 1])
    slot = group._member.communicator.sizes.slot
    own = [call.args[1] for call in spy.call_args_list if call.args[2] == 2 * slot]
    starts = dist.all_gather_values(own[-1])
    assert np.diff(starts).tolist() == [2 * slot] * 3

    real = shm_transport.reserve_own_part

    def short_on_rank_2(segment, ranks, sizes, rank):
        if rank == 2:
            raise OSError(errno.ENOSPC, "no room on this node")
        real(segment, ranks, sizes, rank)

    with (
        mock.patch.object(shm_transport, "reserve_own_part", short_on_rank_2),
        pytest.warns(RuntimeWarning, match="no room on this node"),
    ):
        group = group_on([0, 0, 1, 1])
    dist.all_reduce(array := np.arange(9000), group=group)
    assert np.array_equal(array, 4 * np.arange(9000))


def rounds_of(group, array):
    engine = group._member.engine
    before = engine.rounds
    dist.all_reduce(array, group=group)
    return engine.rounds - before


@on_each_rank(4)
def test_a_late_subgroup_takes_about_as_few_rounds_as_the_world(rank, size):
    *_, late = (dist.new_group() for _ in range(12))
    assert late._member.communicator.sizes.slot <= 16384
    array = np.arange(2**21)
    assert rounds_of(late, array) <= rounds_of(dist.group.WORLD, array) + 2
    assert np.array_equal(array, 16 * np.arange(2**21))


@on_each_rank(3, ["segment"])
def test_groups_that_want_the_wide_slots_at_once_do_not_disturb_each_other(rank, size):
    groups = [dist.group.WORLD, *(dist.new_group(pg_options=options_for("segment")) for _ in "ab")]
    for turn in range(20):
        arrays = [np.arange(30_000) * (rank + 1) + n for n in range(3)]
        order = np.random.default_rng([turn, rank]).permutation(3)
        dist.wait_all([dist.all_reduce(arrays[n], group=groups[n], async_op=True) for n in order])
        for n, array in enumerate(arrays):
            assert np.array_equal(array, np.arange(30_000) * 6 + 3 * n)
