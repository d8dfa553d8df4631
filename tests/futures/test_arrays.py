"""Arrays on their way to a worker and back."""

import functools
import itertools
import os
import pickle

import numpy as np
import pytest

import zmqdist as dist
from tests.failures.sandbox import can_mount, with_own_shm
from tests.futures.scripts import output_of
from tests.jobs import needs, on_each_rank


def add_in_place(array, n):
    array += n
    return array


@pytest.mark.parametrize("length", [10, 1000, 20_000, 300_000])
def test_arrays_are_private_writable_and_taken_at_the_call(pool, length):
    def changing():
        for n in range(6):
            source[:] = original + n // 2
            yield source

    original = np.arange(length)
    source = original.copy()
    source.flags.writeable = False
    maps = [
        pool.map(add_in_place, itertools.repeat(source), range(40)),
        pool.map(functools.partial(add_in_place, source), range(40)),
        pool.map(add_in_place, [source + n for n in range(40)], [0] * 40),
        (f.result() for f in [pool.submit(add_in_place, source, n) for n in range(40)]),
    ]
    source.flags.writeable = True
    changed = pool.map(add_in_place, changing(), [0] * 6)
    for results in map(list, maps):
        for n, result in enumerate(results):
            np.testing.assert_array_equal(add_in_place(result, -n), original)
    np.testing.assert_array_equal(list(changed), [original + n // 2 for n in range(6)])


def test_an_argument_that_a_worker_keeps_is_never_overwritten(one):
    def keep(array):
        os.kept = [*getattr(os, "kept", []), array]

    for n in range(3):
        array = np.full(100_000, n)
        one.submit(keep, array).result()
        list(one.map(keep, [array, array]))
    sums = one.submit(lambda: [int(each.sum()) for each in vars(os).pop("kept")]).result()
    assert sums == [n * 100_000 for n in range(3) for _ in range(3)]


def test_results_outlive_the_pool_survive_a_fork_and_need_no_descriptors(box):
    script = """
    import resource, warnings
    warnings.simplefilter("ignore", DeprecationWarning)
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    before = len(os.listdir("/proc/self/fd"))
    with ProcessPoolExecutor(2) as pool:
        first = pool.submit(np.full, 10**6, 7).result()
        reader, writer = os.pipe()
        if not (child := os.fork()):
            os.read(reader, 1)
            os._exit(int(first.sum() != 7 * 10**6))
        first[:] = 0
        del first
        futures = [pool.submit(np.add, np.full(20_000, n), 1) for n in range(2000)]
        results = [future.result() for future in futures]
        os.write(writer, b".")
    assert os.waitpid(child, 0)[1] == 0
    assert all((each == n + 1).all() for n, each in enumerate(results))
    del pool, futures
    print(len(os.listdir("/proc/self/fd")) - before)
    """
    assert output_of(box, script) == "2"


mounts = pytest.mark.skipif(not can_mount(), reason="needs a mount namespace")


@mounts
def test_an_array_for_many_tasks_is_stored_once(box):
    script = """
    from shm import free_bytes
    big, free = np.arange(2**20), free_bytes()

    def used(array, n):
        return (free - free_bytes()) // array.nbytes

    for arrays in ([big] * 50, itertools.repeat(big), (big[::-1] for _ in range(50))):
        with ProcessPoolExecutor(2) as pool:
            print(max(pool.map(used, arrays, range(50))))
    """
    assert output_of(box, script, prefix=with_own_shm("size=200m")).split() == ["1"] * 3


@mounts
def test_the_pool_goes_on_when_shared_memory_is_full(box):
    script = """
    with open("/dev/shm/full", "wb") as file:
        file.write(bytes(2**20))
    table = np.arange(300_000)

    def work(array, n):
        array += table + n
        return os.abort() if n == 5 else array

    with ProcessPoolExecutor(1) as pool:
        futures = [pool.submit(work, table, n) for n in range(8)]
        results = [*pool.map(work, [table] * 5, range(5), chunksize=5)]
        assert isinstance(futures.pop(5).exception(), BrokenProcessPool)
        results += [future.result() for future in futures]
    print([int(each[0]) for each in results if (each - 2 * table == each[0]).all()])
    """
    expected = str([*range(5), *range(5), 6, 7])
    assert output_of(box, script, prefix=with_own_shm("size=1m")) == expected


def test_short_and_long_orders_may_follow_each_other(one):
    lengths = [n for long in range(2**17 - 600, 2**17 + 40, 8) for n in (long, 5000)]
    arrays = [np.full(length, n, np.uint8) for n, length in enumerate(lengths)]
    futures = [one.submit(add_in_place, array, 1) for array in arrays]
    for future, array in zip(futures, arrays, strict=True):
        np.testing.assert_array_equal(future.result(), array + 1)


def test_workers_fill_a_shared_array_and_its_views_in_place(pool):
    out, expected = pool.shared_empty((50, 6), "int32"), np.zeros((50, 6), "int32")
    for target, mapper in ((out, pool.map), (expected, map)):
        list(mapper(add_in_place, target, range(50)))
        list(mapper(add_in_place, [target.T[0, ::-2], target[1::7, 2:4]], [100, 1000]))
        list(mapper(lambda n, target=target: target.put(n, -1), [5, 17]))
        list(mapper(add_in_place, [np.ma.masked_array(target), target.view(np.recarray)], [3, 4]))
    np.testing.assert_array_equal(out, expected)
    copy = pickle.loads(pickle.dumps(out))
    pool.submit(add_in_place, copy, 1).result()
    np.testing.assert_array_equal(copy, expected)


def test_ranks_fill_a_shared_array_that_is_an_argument_or_a_global(box):
    script = """
    def fill(row):
        row[dist.get_rank()] += 1
        out[1, dist.get_rank()] += 10

    with dist.start(2) as ranks:
        out = ranks.shared_empty((2, 2), int)
        for _ in range(2):
            ranks.run(fill, out[0])
            out += 100
    print(out.tolist())
    """
    assert output_of(box, script) == "[[202, 202], [220, 220]]"


def test_a_worker_lets_go_of_shared_arrays_that_are_no_longer_used(one):
    def count(_):
        return len(os.listdir("/proc/self/fd"))

    counts = [one.submit(count, one.shared_empty(9)).result() for _ in range(30)]
    assert counts[-1] <= counts[2]


def test_a_mapped_file_is_copied_at_the_call_unless_it_is_writable(one, tmp_path):
    file = tmp_path / "array.npy"
    np.save(file, np.arange(3))
    one.submit(add_in_place, np.load(file, "r+")[1:], 10).result()
    assert one.submit(add_in_place, np.load(file, "r"), 1).result().tolist() == [1, 12, 13]
    assert np.load(file).tolist() == [0, 11, 12]


def samples():
    import pandas as pd
    import pyarrow as pa
    import scipy.sparse

    x = np.arange(100_000.0)
    return {
        "frame": pd.DataFrame({"x": x, "day": x.astype("datetime64[s]"), "name": x.astype(str)}),
        "table": pa.table({"x": x, "name": x.astype(str)}),
        "sparse": scipy.sparse.diags(x + 1).tocsr(),
        "masked": np.ma.masked_less(x, 5),
        "rest": [np.array([None, "text"]), x.astype("i1,f8").view(np.recarray), x[::-3]],
    }


def files_behind(shared):
    """Checks the values, and gives the mapping that holds each kind of buffer."""
    expected = samples()
    assert shared["frame"].equals(expected["frame"]) and shared["table"].equals(expected["table"])
    assert (shared["sparse"] != expected["sparse"]).nnz == 0
    assert shared["masked"].tolist() == expected["masked"].tolist()
    assert repr(shared["rest"]) == repr(expected["rest"])
    arrays = [shared["frame"]["x"].to_numpy(), shared["sparse"].indices, shared["rest"][2]]
    assert not any(array.flags.writeable for array in arrays)
    addresses = [array.ctypes.data for array in arrays]
    addresses.append(shared["table"]["name"].chunk(0).buffers()[2].address)
    with open("/proc/self/maps") as maps:
        rows = [line.split() for line in maps]
    spans = [([int(end, 16) for end in row[0].split("-")], row[1], row[4]) for row in rows]
    return {(mode, inode) for a in addresses for (lo, hi), mode, inode in spans if lo <= a < hi}


@needs("pandas", "pyarrow", "scipy")
def test_the_buffers_of_any_shared_object_reach_workers_and_ranks_by_reference(pool):
    shared = dist.share(samples())
    ((mode, _),) = here = files_behind(shared)
    assert mode == "r--s" and pool.submit(files_behind, shared).result() == here
    assert dist.launch(files_behind, 1, [shared]) == [here]


@needs("pandas", "pyarrow", "scipy")
@on_each_rank(2)
def test_the_ranks_of_a_group_share_any_object(rank, size):
    first, second = dist.all_gather_values(files_behind(dist.share(None if rank else samples())))
    assert first == second and len(first) == 1


@needs("torch")
@on_each_rank(2)
def test_tensors_in_a_shared_object_are_copied_on_write(rank, size):
    import torch

    weights = dist.share({"w": torch.arange(10.0**5)})["w"]
    weights += rank
    dist.barrier()
    assert weights.equal(torch.arange(10.0**5) + rank)
