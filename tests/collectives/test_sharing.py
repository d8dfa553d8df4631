"""Arrays that all ranks map."""

import gc
import os
import tempfile

import numpy as np
import pytest

import shm
import zmqdist as dist
from tests.collectives.scenarios import assert_same, noise
from tests.examples.running import run_example
from tests.jobs import TRANSPORTS, needs, on_each_rank


def _mappings():
    """The range, inode and path of each of this process's segments."""
    with open("/proc/self/maps") as maps:
        rows = [line.split(maxsplit=5) for line in maps if "zmqdist-" in line]
    return [(range(*(int(end, 16) for end in r[0].split("-"))), int(r[4]), r[5]) for r in rows]


def _file_behind(array):
    return next(file for span, *file in _mappings() if array.ctypes.data in span)


def _is_held(inode):
    paths = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")]
    opened = [
        os.stat(p).st_ino for p in paths if os.path.exists(p) and "zmqdist-" in os.readlink(p)
    ]
    return inode in opened + [other for _, other, _ in _mappings()]


@on_each_rank(3, TRANSPORTS)
def test_any_array_is_shared_read_only(rank, size):
    grid = np.arange(60_000).reshape(200, 300)
    records = np.arange(9).astype("i1,f8")
    for source in (grid, grid.T, grid[::-3, 1::2], grid[:0], np.array(2.5), records):
        shared = dist.share(source if rank == 1 else None, src=1)
        assert_same(shared, source)
        assert not np.shares_memory(shared, source)
        assert shared.flags.fnc == source.flags.fnc
        with pytest.raises(ValueError, match="read-only"):
            shared[...] = source
        with pytest.raises(ValueError, match="WRITEABLE"):
            shared.flags.writeable = True


@on_each_rank(3, TRANSPORTS)
def test_all_ranks_map_one_nameless_file(rank, size):
    shared = dist.share(noise(100_000))
    files = dist.all_gather_values(_file_behind(shared))
    assert files == [files[0]] * size and "(deleted)" in files[0][1]


@on_each_rank(3, TRANSPORTS)
def test_writes_are_seen_by_every_rank(rank, size):
    shared = dist.shared_empty((size, 5000), np.uint8)
    assert not shared[rank].any()
    shared[rank] = noise(5000, rank)
    dist.barrier()
    assert_same(shared, np.stack([noise(5000, other) for other in range(size)]))
    assert_same(dist.shared_empty(0, "f4"), np.zeros(0, "f4"))
    assert_same(dist.shared_empty((), float), np.zeros(()))


@on_each_rank(3, TRANSPORTS)
def test_the_memory_lasts_exactly_as_long_as_some_view(rank, size):
    group = dist.new_group([1, 2])
    if rank == 0:
        return
    shared = dist.share(noise(100_000) if rank == 2 else None, 2, group)
    inode, piece = _file_behind(shared)[0], shared[-9:]
    del shared
    dist.destroy_process_group(group)
    gc.collect()
    assert_same(piece, noise(100_000)[-9:])
    assert _is_held(inode)
    del piece
    assert not _is_held(inode)


@on_each_rank(3, TRANSPORTS)
def test_a_failure_is_raised_on_every_rank(rank, size):
    before = len(_mappings())
    if shm.free_bytes() < 2**50:
        sizes = r"needs .*1,125,899,906,842,624 bytes.* has .* free"
        with pytest.raises(dist.DistBackendError, match=sizes):
            dist.shared_empty(2**47, np.float64)
        with pytest.raises(dist.DistBackendError, match=sizes):
            dist.share(np.broadcast_to(0.0, 2**47))
    for unusable in (None, (n for n in ())):
        with pytest.raises(
            dist.DistBackendError if rank else TypeError, match="share: array|pickle"
        ):
            dist.share(unusable)
    with pytest.raises(dist.MismatchError, match=r"rank 2 asked for int32\[3\]"):
        dist.shared_empty(1 + rank, np.int32)
    with pytest.raises(ValueError, match="negative"):
        dist.shared_empty(-1, float)
    with pytest.raises(TypeError, match="Python objects"):
        dist.shared_empty(1, object)
    assert len(_mappings()) <= before


@on_each_rank(2)
def test_shared_arrays_hold_no_descriptors(rank, size):
    before = len(os.listdir("/proc/self/fd"))
    arrays = [
        make for _ in range(20) for make in (dist.share(np.ones(2)), dist.shared_empty(2, int))
    ]
    assert len(os.listdir("/proc/self/fd")) == before and arrays[0].sum() == 2


@on_each_rank(3, TRANSPORTS)
def test_an_output_that_another_rank_uses_is_refused(rank, size):
    shared = dist.shared_empty((size, 3000), float)
    shared[rank] = 1
    with tempfile.NamedTemporaryFile() as file:
        file.truncate(800)
        name = dist.broadcast_value(file.name)
        mapped, copied = (np.memmap(name, float, mode) for mode in ("r+", "c"))
        dist.barrier()
    for call in (
        lambda: dist.all_reduce(shared),
        lambda: dist.all_reduce(shared[rank // 2, ::2], async_op=True).wait(),
        lambda: dist.reduce(shared, 1),
        lambda: dist.all_gather(shared, np.zeros(3000)),
        lambda: dist.all_to_all_single(shared[rank], shared[rank - 1]),
        lambda: dist.all_reduce(mapped),
        lambda: dist.all_reduce(np.lib.stride_tricks.as_strided(mapped)),
    ):
        with pytest.raises(dist.MismatchError, match="ranks 0 and . passed the same shared memory"):
            call()
    assert (shared == 1).all()
    dist.barrier()
    dist.all_reduce(shared[rank])
    dist.barrier()
    dist.all_reduce(shared[:, rank::size], async_op=True).wait()  # disjoint, but interleaved
    dist.barrier()
    assert (shared == 9).all()
    copied[:] = rank
    dist.all_reduce(copied)
    assert (copied == 3).all()


@needs("torch", "ml_dtypes")
@on_each_rank(1)
def test_tensors_and_their_dtypes_are_accepted(rank, size):
    import torch

    shared = dist.share(torch.arange(6.0).bfloat16().requires_grad_())
    assert_same(shared.astype("f4"), np.arange(6, dtype="f4"))
    assert dist.shared_empty(torch.Size([2, 3]), torch.int16).dtype == np.int16


def test_the_example_runs():
    done = run_example("shared_array.py", "8")
    assert "4 ranks share one array of 8 MiB" in done.stdout
    assert f"sum {sum(range(2**20))}" in done.stdout
