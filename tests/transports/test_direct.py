"""Calls that reach a peer's array where it is: through its arena, or through the kernel."""

import ctypes
import dataclasses
import gc
import itertools
import os
import platform
import random
import signal
import struct
import warnings
from unittest import mock

import numpy as np
import pytest

import zmqdist as dist
from tests.collectives.array_cases import OPERATIONS, Case
from tests.collectives.scenarios import assert_same, interrupt, noise
from tests.collectives.test_conformance import random_case
from tests.jobs import needs, on_each_rank, on_new_ranks, on_ranks
from zmqdist.api.shared_arrays import own_arena

MIB = 2**20
SECCOMP_ACTIONS = {"kill": 0x80000000, "trap": 0x30000, "refuse": 0x50001, "allow": 0x7FFF0000}


def calls(transport, group=None):
    return dist.transport_stats(group)[transport]["calls"]


def shared(contents):
    array = dist.empty(contents.shape, contents.dtype)
    array[...] = contents
    return array


def check_every_operation(rows):
    for seed, operation in enumerate(OPERATIONS):
        for root in (0, 1):
            before = calls("direct")
            Case(operation, (rows,), root=root + seed, seed=seed, empty=dist.empty).check()
            assert calls("direct") == before + 1, operation


@pytest.mark.parametrize(("size", "rows"), [(2, 8193), (2, 300_001), (3, 400_003), (5, 9001)])
def test_collectives_on_shared_arrays_are_not_staged_and_equal_numpy(size, rows):
    on_ranks(size, check_every_operation, rows)


@needs("ml_dtypes")
@on_each_rank(3, ["segment"])
def test_any_mixture_of_shared_and_ordinary_arrays_is_right(rank, size):
    choose = random.Random(0)
    for _ in range(600):
        case, ordinary_rank = random_case(choose), choose.randrange(3 * size)
        case = dataclasses.replace(case, empty=np.empty if rank == ordinary_rank else dist.empty)
        case.check()
    assert calls("direct") > 10 and calls("segment") > 10


@on_each_rank(3)
def test_a_reduction_has_the_same_bits_on_shared_arrays(rank, size):
    for dtype, op in itertools.product(("float16", "float32"), ("sum", "avg")):
        ordinary = np.random.default_rng(rank).normal(size=700_001).astype(dtype)
        direct = shared(ordinary)
        for array in (ordinary, direct[:-7], direct[-7:]):
            dist.all_reduce(array, op)
        assert direct.tobytes() == ordinary.tobytes()
    with pytest.raises(dist.MismatchError):
        dist.all_reduce(direct[: 100_000 + rank])
    assert direct.tobytes() == ordinary.tobytes() and calls("direct") == 4


@on_each_rank(3)
def test_an_array_may_be_overwritten_as_soon_as_its_call_returns(rank, size):
    mine, everyones = dist.empty(50_000, "int64"), dist.empty((size, 50_000), "int64")
    for turn in range(300):
        mine[:] = turn + rank
        dist.all_gather_single(everyones, mine)
        mine[:] = turn if rank == turn % size else -1
        dist.broadcast(mine, turn % size)
        dist.all_reduce(mine)
        assert (mine == 3 * turn).all() and (turn + np.arange(size) == everyones.T).all()


def exchange(array, group=None):
    """Rank 0 sends while it has a receive pending. Returns what this rank got."""
    inbox, other = np.zeros_like(array), 1 - dist.get_rank()
    receive = dist.irecv(inbox, other, group)
    if other == 0:
        receive.wait()
    dist.wait_all([dist.isend(array, other, group), receive])
    return inbox


@on_each_rank(2)
def test_messages_are_read_from_a_shared_array_even_if_both_ranks_send_first(rank, size):
    for length in (40_000, 3 * MIB + 1):
        array, inbox = shared(noise(length, rank)), np.empty(length, np.uint8)
        dist.send(array, 1 - rank)
        array[:] = 0
        dist.recv(inbox, 1 - rank)
        assert_same(inbox, noise(length, 1 - rank))
    work = dist.isend(array, 1 - rank)
    with pytest.raises(dist.MismatchError):
        dist.recv(inbox[1:], 1 - rank)
    assert work.wait() and calls("direct") == 3


def kernel_allows_reading(pid):
    word = ctypes.c_long(7)
    address = dist.all_gather_values(ctypes.addressof(word))[0]
    local, remote = ((ctypes.c_size_t * 2)(at, 8) for at in (ctypes.addressof(word), address))
    one = ctypes.c_ulong(1)
    read = ctypes.CDLL(None).process_vm_readv(pid, local, one, remote, one, ctypes.c_ulong(0))
    return dist.broadcast_value(read == 8, 1)


@on_each_rank(2)
def test_an_exchange_of_ordinary_arrays_is_read_through_the_kernel_where_that_is_allowed(
    rank, size
):
    allowed = kernel_allows_reading(dist.broadcast_value(os.getpid()))
    for view in (np.asarray, np.flip):
        assert_same(exchange(view(noise(3 * MIB + 5, rank))), view(noise(3 * MIB + 5, 1 - rank)))
    assert calls("cma") == (2 if allowed and rank == 0 else 0)


@on_each_rank(2)
def test_the_kernel_reads_whole_arrays_wherever_they_lie_in_their_pages(rank, size):
    def placed(offset):
        memory = np.zeros(MIB + 3 * 4096, np.uint8)
        return memory[-memory.ctypes.data % 4096 :], slice(offset, offset + MIB + extra)

    for distance, extra in itertools.product((0, 1, 16, 31, 32, 4095), (0, 511, 512, 513)):
        (source, sent), (target, received) = placed(8), placed(8 + distance)
        source[sent] = noise(MIB + extra, rank)
        expected = np.zeros_like(target)
        expected[received] = noise(MIB + extra, 1 - rank)
        receive = dist.irecv(target[received], 1 - rank)
        dist.wait_all([dist.isend(source[sent], 1 - rank), receive])
        assert_same(target, expected)


@pytest.mark.parametrize(
    ("size", "by_kernel"), [(2, ["scatter"]), (3, ["scatter", "all_to_all", "all_to_all_single"])]
)
def test_collectives_are_read_through_the_kernel_where_that_is_faster(size, by_kernel):
    def rank():
        allowed = kernel_allows_reading(dist.broadcast_value(os.getpid()))
        for seed, operation in enumerate(OPERATIONS):
            before = calls("cma")
            Case(operation, (400_003,), root=seed, seed=seed).check()
            assert calls("cma") - before == (allowed and operation in by_kernel), operation
        before = calls("cma")
        gathered = dist.gather_values(np.ones(MIB))
        assert calls("cma") == before and (dist.get_rank() or np.sum(gathered) == size * MIB)

    on_ranks(size, rank)


def drop_capabilities():
    """Root may read any process."""
    version = 0x20080522
    ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(version, 0), (ctypes.c_uint32 * 6)())


def forbid_looking():
    drop_capabilities()
    set_dumpable = 4
    ctypes.CDLL(None).prctl(set_dumpable, 0)


@pytest.mark.parametrize("when", ["before the group forms", "afterwards"])
def test_ranks_that_may_not_look_into_each_other_stage_everything_in_silence(when):
    def rank(number):
        if when == "afterwards":
            dist.init_process_group()
        forbid_looking()
        dist.barrier() if when == "afterwards" else dist.init_process_group()
        arrays = noise(3 * MIB, number), shared(noise(3 * MIB, number))
        for array in arrays * 2:
            assert_same(exchange(array), noise(3 * MIB, 1 - number))
            dist.all_reduce(total := shared(np.ones(MIB)))
            assert (total == 2).all()
            Case("scatter", (MIB,)).check()
        assert calls("direct") == calls("cma") == 0

    dist.spawn(rank, nprocs=2)


def filter_kernel_reads(action):
    """Installs a seccomp filter, which answers `process_vm_readv` with the action."""
    number = {"x86_64": 310, "aarch64": 270}[platform.machine()]
    load_number, skip_unless_equal, answer = 0x20, 0x15, 0x06
    program = [(load_number, 0, 0, 0), (skip_unless_equal, 0, 1, number)]
    program += [(answer, 0, 0, SECCOMP_ACTIONS[each]) for each in (action, "allow")]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    prctl, no_new_privileges, set_seccomp = ctypes.CDLL(None).prctl, 38, 22
    assert prctl(no_new_privileges, 1, 0, 0, 0) == 0
    assert prctl(set_seccomp, 2, struct.pack("HP", len(program), ctypes.addressof(code))) == 0


@pytest.mark.parametrize("filtered", [pytest.param((0, 1), marks=pytest.mark.slow), (1,)])
@pytest.mark.parametrize("action", SECCOMP_ACTIONS)
def test_a_seccomp_filter_is_obeyed_and_kills_no_rank(action, filtered):
    def rank(number):
        if number in filtered:
            filter_kernel_reads(action)
        dist.init_process_group()
        allowed = action == "allow" and kernel_allows_reading(dist.broadcast_value(os.getpid()))
        assert_same(exchange(noise(3 * MIB, number)), noise(3 * MIB, 1 - number))
        Case("scatter", (MIB,)).check()
        assert (calls("cma") > 0) == allowed
        with pytest.raises(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)

    dist.spawn(rank, nprocs=2)


def test_a_collective_starts_again_if_only_one_rank_cannot_be_read():
    def rank():
        drop_capabilities()
        if dist.get_rank() == 1:
            forbid_looking()
        dist.barrier()
        for seed in range(2):
            Case("all_to_all_single", (400_003,), seed=seed).check()
        return calls("cma"), calls("segment")

    assert on_new_ranks(3, rank) == [(0, 2)] * 3


@pytest.mark.parametrize("call", ["all_reduce", "arena", "kernel", "scatter"])
def test_a_death_in_mid_copy_is_named_and_never_gives_a_wrong_result(call):
    def rank(number):
        dist.init_process_group()
        array = (np.empty if call in ("kernel", "scatter") else dist.empty)(4 * MIB, "int32")
        with pytest.raises(dist.PeerFailedError, match="rank 0"):
            for turn in itertools.count():
                if (turn, number) == (3, 0):
                    signal.signal(signal.SIGALRM, lambda *_: os._exit(0))
                    signal.setitimer(signal.ITIMER_REAL, 0.004)
                array[:] = turn
                if call == "all_reduce":
                    dist.all_reduce(array)
                    assert (array == 2 * turn).all()
                elif call == "scatter":
                    output = np.zeros_like(array)
                    dist.scatter(output, None if number else [array, array], 0)
                    assert (output == turn).all()
                else:
                    assert (exchange(array) == turn).all()

    dist.spawn(rank, nprocs=2)


@on_each_rank(2)
def test_an_interrupted_call_leaves_its_shared_array_alone(rank, size):
    for call in (dist.all_reduce, lambda array, group: dist.send(array, 1, group)):
        group, array = dist.new_group(), shared(np.ones(MIB))
        dist.all_reduce(shared(array), group=group)  # so that the arenas are mapped
        if rank == 0:
            interrupt(call, array, group=group)
            array[:] = 5
        dist.barrier()
        if rank == 1:
            with pytest.raises(dist.PeerFailedError, match="rank 0"):
                call(array, group=group) if call is dist.all_reduce else dist.recv(array, 0, group)
        dist.barrier()
        assert (array == (1 if rank else 5)).all()


def reserved_bytes():
    return os.fstat(own_arena()._segment.fileno()).st_blocks * 512


def test_memory_lasts_as_long_as_some_view_and_arrays_never_overlap():
    gc.collect()
    before, choose, alive = reserved_bytes(), random.Random(1), {}
    for number in range(500):
        alive[number] = shared(np.full(choose.choice([0, 1, 512, 513, 70_000]), number))[::2]
        if choose.random() < 0.5:
            del alive[choose.choice(list(alive))]
    assert all((view == number).all() for number, view in alive.items())
    assert reserved_bytes() > before + MIB
    alive.clear()
    assert reserved_bytes() == before


def test_what_cannot_be_allocated_gets_a_clear_error():
    with pytest.raises(dist.DistBackendError, match=r"needs 1024 GiB .* of shared memory"):
        dist.empty(2**40, "uint8")
    with pytest.raises(ValueError, match="negative length"):
        dist.empty((2, -1))
    with pytest.raises(TypeError, match="Python objects"):
        dist.empty(3, object)


@on_each_rank(1)
def test_a_forked_child_shares_the_array_and_cannot_free_it(rank, size):
    warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
    array = shared(np.ones(5000))
    if not (child := os.fork()):
        array[0] = 2
        del array
        shared(np.zeros(5000))
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0 and array.sum() == 5001


@needs("torch")
@on_each_rank(2)
def test_a_torch_dtype_gives_a_tensor(rank, size):
    import torch

    tensor = dist.empty((3, 40_000), torch.bfloat16).fill_(1.5)
    dist.all_reduce(tensor, async_op=True).wait()
    assert tensor.equal(torch.full((3, 40_000), 3.0, dtype=torch.bfloat16)) and calls("direct") == 1
    assert dist.empty(0, torch.int8).shape == (0,) and dist.empty((), torch.bool).shape == ()


@on_each_rank(1)
def test_memory_that_could_not_be_reserved_is_not_recycled(*_):
    with mock.patch("shm.Segment.reserve", side_effect=OSError), pytest.raises(OSError):
        own_arena().allocate(MIB, is_recycled=True)
    gc.collect()
    assert own_arena().recycled(MIB) is None
