"""What is particular to a store in a file."""

import gc
import os

import pytest

import zmqdist as dist
from zmqdist.store.table import Table


def test_the_last_user_removes_the_file(folder):
    path = folder / "file"
    first, second = dist.FileStore(path), dist.FileStore(path)
    assert path.stat().st_mode & 0o777 == 0o600
    first.close()
    assert path.exists()
    del second
    assert not path.exists()
    with pytest.raises(dist.DistStoreError, match="is closed"):
        first.get("k")


def test_with_a_world_size_the_file_waits_for_users_who_have_not_come(folder):
    with dist.FileStore(folder / "file", 2) as early:
        early.set("k", "v")
    with dist.FileStore(folder / "file", 2) as late:
        assert late.get("k") == b"v"
    assert list(folder.iterdir()) == []


def test_processes_count_together_without_losing_an_add(script, folder):
    code = """
        store = dist.FileStore(path, 3)
        store.barrier("start", 3)
        print(*[store.add("n", 1) for _ in range(300)])
    """
    counters = [script(code, path=str(folder / "file")) for _ in range(3)]
    sums = [int(n) for counter in counters for n in counter.finish().split()]
    assert sorted(sums) == list(range(1, 901))
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize("child_lives_on", [False, True])
def test_a_killed_job_leaves_no_values(script, folder, child_lives_on):
    job = script(
        """
        store = dist.FileStore(path, 2)
        store.set("old", "value")
        if not (fork and os.fork()):
            print()
        input()
        """,
        path=str(folder / "file"),
        fork=child_lives_on,
    )
    job.line()
    job.kill()
    with dist.FileStore(folder / "file") as store:
        assert store.list_keys() == []


def test_a_file_that_was_cut_short_starts_afresh(folder):
    with dist.FileStore(folder / "file", 2) as store:
        store.set("old", bytes(1000))
    os.truncate(folder / "file", 100)
    with dist.FileStore(folder / "file") as store:
        assert store.list_keys() == []


def test_another_kind_of_file_is_named_and_left_alone(folder):
    (folder / "notes").write_text("precious")
    with pytest.raises(dist.DistStoreError, match="notes is not a zmqdist store"):
        dist.FileStore(folder / "notes")
    assert (folder / "notes").read_text() == "precious"
    with pytest.raises(dist.DistStoreError, match="missing/file: No such file"):
        dist.FileStore(folder / "missing" / "file")


def test_a_store_may_be_collected_while_its_thread_has_the_file_locked(folder, monkeypatch):
    apply = Table.apply
    with dist.FileStore(folder / "file") as store:
        cycle = [dist.FileStore(folder / "file")]
        cycle.append(cycle)
        monkeypatch.setattr(Table, "apply", lambda *args: (gc.collect(), apply(*args))[1])
        del cycle
        assert store.add("n", 1) == 1
    assert list(folder.iterdir()) == []
