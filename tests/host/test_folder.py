import os
import stat
from pathlib import Path

import pytest

import shm
from shm.claim import claim
from zmqdist.errors import DistNetworkError
from zmqdist.host import folder


def make(*names):
    for name in names:
        folder.create_inside(Path(folder.path(), name).touch)


def test_a_sweep_takes_only_what_nobody_holds(box):
    make("dead", "dead.lock", "live", "live.lock", "zmqdist-00.segment")
    assert stat.S_IMODE(os.stat(folder.path()).st_mode) == 0o700
    with (
        open(Path(folder.path(), "live.lock")) as lock,
        shm.Segment.create(10, folder=folder.path()) as segment,
    ):
        assert claim(lock.fileno())
        folder.sweep()
        assert set(os.listdir(folder.path())) == {"live", "live.lock", Path(segment.name).name}
    folder.sweep()
    assert box.leftovers() == []


def test_a_folder_that_another_job_removes_in_between_is_made_again(box):
    attempts = []

    def create():
        if not attempts:
            attempts.append(folder.remove_if_empty())
        Path(folder.path(), "mine").touch()

    folder.create_inside(create)
    assert os.listdir(folder.path()) == ["mine"]


@pytest.mark.parametrize("kind", ["open", "link"])
def test_a_folder_that_is_not_private_is_neither_used_nor_swept(box, tmp_path, kind):
    path = Path(folder.path())
    if kind == "open":
        path.mkdir()
        path.chmod(0o755)
    else:
        path.symlink_to(tmp_path)
    (path / "theirs.lock").touch()
    with pytest.raises(DistNetworkError, match="only this user"):
        make("mine")
    folder.sweep()
    assert os.listdir(path) == ["theirs.lock"]


def test_a_missing_runtime_folder_is_an_error_with_advice(monkeypatch, tmp_path):
    monkeypatch.setenv("ZMQDIST_RUNTIME_DIR", str(tmp_path / "absent"))
    with pytest.raises(DistNetworkError, match="set ZMQDIST_RUNTIME_DIR"):
        make("mine")
