import threading

import pytest

import zmqdist as dist
from tests.jobs import TRANSPORTS, on_each_rank
from zmqdist.collective_utils import all_gather, all_gather_object_enforce_type, broadcast


def fail():
    raise KeyError("no such shard")


def test_without_a_group_nothing_is_pickled():
    lock = threading.Lock()
    assert broadcast(lock) is broadcast(lambda: lock) is lock
    assert all_gather(lock) == all_gather(lambda: lock) == [lock]


@pytest.mark.parametrize("call", [broadcast, all_gather])
def test_without_a_group_a_failure_names_its_stage(call):
    with pytest.raises(RuntimeError, match=r"rank 0 failed in stage 'load'.*shard") as caught:
        call(fail, stage_name="load")
    assert isinstance(caught.value.__cause__, KeyError)


def test_a_value_cannot_go_with_a_failure():
    with pytest.raises(ValueError, match="success=False"):
        broadcast(1, success=False)


@on_each_rank(3, TRANSPORTS)
def test_callables_run_once_and_only_where_they_should(rank, size):
    calls, world = [], dist.group.WORLD

    def step():
        calls.append(rank)
        return "x" * 5000 * rank

    assert broadcast(step, rank=2, pg=world) == "x" * 10_000
    assert calls == [2] * (rank == 2)
    assert all_gather(step, pg=world) == ["", "x" * 5000, "x" * 10_000]
    assert len(calls) == 1 + (rank == 2)


@on_each_rank(3, TRANSPORTS)
def test_ranks_are_those_of_the_subgroup(rank, size):
    group = dist.new_group([1, 2])
    if rank == 0:
        assert broadcast(fail, pg=group) is None and all_gather(fail, pg=group) == []
        return
    assert broadcast(rank, pg=group) == 1 and broadcast(rank, rank=1, pg=group) == 2
    assert all_gather(rank, pg=group) == [1, 2]
    with pytest.raises(RuntimeError, match=r"rank 1 \(global rank 2\) failed"):
        all_gather(fail if rank == 2 else rank, pg=group)
    with pytest.raises(ValueError, match="rank=2"):
        broadcast(rank, rank=2, pg=group)


@on_each_rank(3, TRANSPORTS)
def test_one_ranks_failure_raises_on_all(rank, size):
    world = dist.group.WORLD
    for bad, message in [(fail, "no such shard"), (threading.Lock, "pickle")]:
        for call, keywords in [(broadcast, {"rank": 1}), (all_gather, {})]:
            with pytest.raises(RuntimeError, match=message) as caught:
                call(bad if rank == 1 else rank, stage_name="load", pg=world, **keywords)
            assert "rank 1" in str(caught.value) and "'load'" in str(caught.value)
    with pytest.raises(RuntimeError, match=r"rank 0 failed.*success=False"):
        broadcast(None, success=rank != 0, pg=world)


@on_each_rank(3, TRANSPORTS)
def test_different_stages_raise_on_all(rank, size):
    for call in (broadcast, all_gather):
        with pytest.raises(RuntimeError, match="rank 2 is in stage 'save'"):
            call(rank, stage_name="save" if rank == 2 else "load", pg=dist.group.WORLD)


@on_each_rank(3, TRANSPORTS)
def test_types_are_enforced(rank, size):
    world, found = dist.group.WORLD, [None] * size
    with pytest.raises(TypeError, match="index 2"):
        all_gather_object_enforce_type(world, found, "2" if rank == 2 else rank)
    all_gather_object_enforce_type(world, found, rank or None, lambda first, other: True)
    assert found == [None, 1, 2]
