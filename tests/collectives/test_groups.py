"""Making, using and destroying groups."""

import gc
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest

import zmqdist as dist
from tests.collectives.scenarios import (
    assert_receives,
    assert_same,
    noise,
)
from tests.jobs import TRANSPORTS, on_each_rank, on_new_ranks, on_ranks
from tests.polling import eventually
from zmqdist.api.groups import default_store

OUTSIDE = dist.GroupMember.NON_GROUP_MEMBER


def assert_has_members(group, members):
    rank = dist.get_rank()
    if rank not in members:
        assert group == OUTSIDE
        return
    assert dist.get_process_group_ranks(group) == members
    assert dist.get_world_size(group) == group.size() == len(members)
    assert dist.get_rank(group) == dist.get_group_rank(group, rank) == members.index(rank)
    assert dist.get_global_rank(group, group.rank()) == rank
    gathered = np.zeros((len(members), 9000), np.uint8)
    dist.all_gather_into_tensor(gathered, noise(9000, rank), group)
    assert_same(gathered, np.stack([noise(9000, member) for member in members]))


@on_each_rank(4, TRANSPORTS)
def test_groups_may_overlap_repeat_and_keep_their_order(rank, size):
    lists = [[0, 1, 2], [3, 1], [2], [1, 3], [], range(size)]
    groups = [dist.new_group(ranks) for ranks in lists]
    for group, ranks in zip(groups, lists, strict=True):
        assert_has_members(group, sorted(ranks))
    assert_has_members(dist.new_group([3, 0, 2], sort_ranks=False), [3, 0, 2])


@on_each_rank(4, TRANSPORTS)
def test_subgroups_split_a_group_into_runs(rank, size):
    own, groups = dist.new_subgroups(2)
    assert own is groups[rank // 2]
    assert_has_members(groups[0], [0, 1])
    assert_has_members(groups[1], [2, 3])
    assert_has_members(dist.new_subgroups(1, own)[0], [rank])


@on_each_rank(4, TRANSPORTS)
def test_calls_do_nothing_on_a_non_member(rank, size):
    group, array = dist.new_group([0]), np.arange(3)
    if rank == 0:
        return
    assert dist.get_rank(group) == dist.get_world_size(group) == -1
    for call, arguments, result in [
        (dist.all_reduce, [array], None),
        (dist.barrier, [], None),
        (dist.send, [array, 0], None),
        (dist.isend, [array, 0], None),
        (dist.recv, [array, 0], -1),
        (dist.irecv, [array, 0], None),
        (dist.all_gather_object, [[None], 1], None),
        (dist.recv_object_list, [[None], 0], -1),
        (dist.broadcast_value, [1], None),
        (dist.share, [array], None),
    ]:
        with pytest.warns(UserWarning, match="not in the group") as caught:
            assert call(*arguments, group=group) == result
        assert caught[0].filename == __file__
    assert_same(array, np.arange(3))
    dist.destroy_process_group(group)


@on_each_rank(4, TRANSPORTS)
def test_options_reach_a_subgroup(rank, size):
    options = dist.ProcessGroupGloo._Options()
    options._timeout, options._threads, options.shm_threshold = 21.0, 4, "1 MiB"
    group = dist.new_group(pg_options=options, backend="gloo")
    dist.all_reduce(np.zeros(4), group=group)
    assert dist.transport_stats(group)["zmq"] == {"calls": 1, "bytes": 32}
    assert dist.get_backend(group) == "gloo"
    assert group._member.communicator.detector.seconds == 21
    assert (
        dist.new_group(
            None, timedelta(seconds=22), None, options
        )._member.communicator.detector.seconds
        == 22
    )
    assert dist.new_group()._member.communicator.detector.seconds == 30


@on_each_rank(4, TRANSPORTS)
def test_the_default_store_is_common_to_all_ranks(rank, size):
    default_store().set(f"from {rank}", str(rank))
    assert default_store().get(f"from {size - 1 - rank}") == b"%d" % (size - 1 - rank)


@on_each_rank(4, TRANSPORTS)
def test_wrong_arguments_are_refused(rank, size):
    for error, call in [
        (ValueError, lambda: dist.new_group([0, 0])),
        (ValueError, lambda: dist.new_group([-1])),
        (ValueError, lambda: dist.new_group([size])),
        (TypeError, lambda: dist.new_group([0.5])),
        (ValueError, lambda: dist.new_group(backend="nccl")),
        (TypeError, lambda: dist.new_group(pg_options=3)),
        (ValueError, lambda: dist.new_subgroups(3)),
        (ValueError, dist.new_subgroups),
        (ValueError, dist.init_process_group),
        (ValueError, lambda: dist.get_global_rank(dist.group.WORLD, size)),
        (ValueError, lambda: dist.get_group_rank(dist.group.WORLD, size)),
        (TypeError, lambda: dist.barrier("world")),
        (TypeError, lambda: pickle.dumps(dist.group.WORLD)),
    ]:
        with pytest.raises(error):
            call()


@on_each_rank(4, TRANSPORTS)
def test_destroying_finishes_work_and_then_refuses_calls(rank, size):
    group, array = dist.new_group(), np.arange(50_000)
    reduced = dist.all_reduce(array, group=group, async_op=True)
    dist.destroy_process_group(group)
    assert reduced.is_success()
    assert_same(array, size * np.arange(50_000))
    for call in (
        lambda: dist.barrier(group),
        lambda: dist.barrier(group, async_op=True).wait(),
        lambda: dist.send(array[:1], (rank + 1) % size, group),
        lambda: dist.irecv(array, group=group).wait(),
        lambda: dist.all_gather_values(1, group),
    ):
        with pytest.raises(dist.DistBackendError, match="has been destroyed"):
            call()


@on_each_rank(4, TRANSPORTS)
def test_destroying_ends_a_receive_on_another_thread(rank, size):
    group = dist.new_group([rank])
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(dist.recv, np.zeros(1), group=group)
        eventually(group._member.engine.messages)
        dist.destroy_process_group(group)
        with pytest.raises(dist.DistBackendError, match="has been destroyed"):
            waiting.result()


def test_calls_need_a_default_group():
    assert not dist.is_initialized() and dist.group.WORLD is None
    for call in (dist.get_rank, dist.barrier, dist.new_group, lambda: dist.send(np.zeros(1), 0)):
        with pytest.raises(ValueError, match="init_process_group"):
            call()


def _stand_alone(path):
    rank = 1 - dist.get_rank()
    dist.destroy_process_group()
    group = dist.ProcessGroup(dist.FileStore(path, 2), rank, 2, timedelta(seconds=30))
    dist.send(noise(5), 1, group) if rank == 0 else assert_receives(noise(5), 0, group=group)
    return dist.is_initialized(), group.rank(), dist.all_gather_values(rank * 10, group)


def test_a_group_can_be_made_from_a_store_alone(tmp_path):
    results = on_ranks(2, _stand_alone, str(tmp_path / "store"))
    assert results == [(False, 1, [0, 10]), (False, 0, [0, 10])]


def _descriptors():
    paths = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")]
    return [path for path in paths if os.path.exists(path)]


def _fill_a_hundred_groups():
    rank, size = dist.get_rank(), dist.get_world_size()
    groups = [dist.group.WORLD, *(dist.new_group() for _ in range(100))]
    for group in groups:
        array = np.full(2**17, rank)
        dist.all_reduce(array, group=group)
        assert array[-1] == sum(range(size))
        works = [
            start(array.copy(), peer, group)
            for start in (dist.irecv, dist.isend)
            for peer in range(size)
            if peer != rank
        ]
        assert all(work.wait() for work in works)
        assert dist.transport_stats(group)["zmq"]["calls"] == 0
    dist.barrier()
    files = [os.stat(path) for path in _descriptors() if "/dev/shm/" in os.readlink(path)]
    blocks = {status.st_ino: status.st_blocks for status in files}
    assert len(blocks) >= len(groups)
    return 512 * sum(blocks.values())


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_a_hundred_busy_groups_fit_in_64_megabytes(size):
    assert max(on_new_ranks(size, _fill_a_hundred_groups)) < 64 * 10**6


def _holdings():
    with open("/proc/self/maps") as maps:
        mappings = sum("zmqdist-" in line for line in maps)
    names = sorted(thread.name for thread in threading.enumerate())
    return len(_descriptors()), len(os.listdir("/proc/self/task")), names, mappings


@on_each_rank(2, TRANSPORTS)
def test_groups_leave_nothing_behind(rank, size):
    def cycle():
        group = dist.new_group()
        dist.all_reduce(np.zeros(9000), group=group, async_op=True)
        work = dist.irecv(np.zeros(9000), 1 - rank, group)
        dist.barrier(group)
        dist.send(np.zeros(9000), 1 - rank, group)
        work.wait()
        dist.destroy_process_group(group)
        assert not [thread for thread in threading.enumerate() if thread.name in ours]

    ours = ("zmqdist-progress",)
    gc.disable()
    cycle()
    dist.barrier()
    before = _holdings()
    for _ in range(20):
        cycle()
    eventually(lambda: all(now <= then for now, then in zip(_holdings(), before, strict=True)))
