"""Segments on their own."""

import errno
import gc
import mmap
import os
import shutil
import signal
import subprocess
import sys

import pytest

import shm
from shm import Segment


@pytest.fixture(params=["shared memory", "file"])
def folder(request, tmp_path):
    return str(tmp_path) if request.param == "file" else None


def path_of(name):
    return name if name.count("/") > 1 else f"/dev/shm{name}"


def python(code, *arguments):
    command = [sys.executable, "-c", f"import os, sys, shm\n{code}", *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)


def test_another_process_sees_the_same_memory_without_zmq_or_zmqdist(folder):
    with Segment.create(100, folder=folder) as segment, segment.map() as memory:
        memory[:4] = b"ping"
        child = python(
            "memory = shm.Segment.attach(sys.argv[1]).map()\n"
            "memory[4:8] = memory[:4].upper()\n"
            "print({'zmq', 'zmqdist'} & set(sys.modules))",
            segment.name,
        )
        assert child.stdout == "set()\n"
        assert memory[:] == b"pingPING" + bytes(92)


def test_a_segment_is_private_and_reserved_up_front(folder):
    with Segment.create(2**20, folder=folder) as segment:
        status = os.stat(path_of(segment.name))
        assert status.st_mode & 0o777 == 0o600
        assert status.st_blocks * 512 >= status.st_size == segment.size == 2**20


def test_growing_reserves_nothing_and_never_shrinks():
    with Segment.create(mmap.PAGESIZE) as segment:
        segment.grow(2**30)
        segment.grow(1)
        segment.reserve(2**29, mmap.PAGESIZE)
        assert segment.size == 2**30
        assert os.stat(path_of(segment.name)).st_blocks * 512 == 2 * mmap.PAGESIZE


def test_a_mapping_outlives_the_name_and_the_segment(folder):
    with Segment.create(8, folder=folder) as segment:
        memory, read_only = segment.map(), segment.map(writable=False)
        segment.unlink()
    memory[:] = b"still up"
    assert read_only[:] == b"still up"
    with pytest.raises(TypeError):
        read_only[0] = 1
    with pytest.raises(FileNotFoundError):
        Segment.attach(segment.name)
    with pytest.raises(ValueError, match="closed"):
        segment.map()


def test_a_size_that_cannot_be_had_raises_and_leaves_nothing(monkeypatch):
    if not os.statvfs("/dev/shm").f_blocks:
        pytest.skip("shared memory has no limit here")
    token = os.urandom(8)
    monkeypatch.setattr(os, "urandom", lambda count: token)
    with pytest.raises(OSError) as caught:
        Segment.create(2**50)
    assert caught.value.errno == errno.ENOSPC
    assert not [name for name in os.listdir("/dev/shm") if token.hex() in name]
    assert 0 < shm.free_bytes() < 2**50


def test_a_dropped_segment_closes_its_descriptor():
    segment = Segment.create(8)
    segment.unlink()
    name = segment.name

    def is_open():
        fds = os.listdir("/proc/self/fd")
        return any(name in os.path.realpath(f"/proc/self/fd/{fd}") for fd in fds)

    assert is_open()
    del segment
    gc.collect()
    assert not is_open()


def test_a_relative_folder_works(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Segment.create(8, folder=".") as segment:
        assert [str(path) for path in tmp_path.iterdir()] == [segment.name]


def test_only_private_segments_can_be_attached(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(ValueError, match="not the name of a segment"):
        Segment.attach(str(tmp_path / "notes"))
    link = tmp_path / "zmqdist-00.segment"
    link.symlink_to(tmp_path / "notes")
    with pytest.raises(OSError, match="symbolic links"):
        Segment.attach(str(link))
    with Segment.create(8, folder=str(tmp_path)) as segment:
        os.chmod(segment.name, 0o640)
        with pytest.raises(PermissionError, match="not private"):
            Segment.attach(segment.name)


def test_a_sweep_removes_only_segments_whose_maker_has_died(tmp_path):
    (tmp_path / "zmqdist-notes").touch()
    with Segment.create(8, folder=str(tmp_path)) as live:
        child = python(
            "segment = shm.Segment.create(8, folder=sys.argv[1])\nos.kill(os.getpid(), 9)",
            str(tmp_path),
        )
        assert child.returncode == -signal.SIGKILL
        assert len(os.listdir(tmp_path)) == 3
        shm.sweep(str(tmp_path))
        assert set(os.listdir(tmp_path)) == {"zmqdist-notes", os.path.basename(live.name)}


IMPATIENT_KERNEL = """
#include <errno.h>
#include <fcntl.h>
int fallocate(int, int, off_t, off_t);
int posix_fallocate(int fd, off_t offset, off_t bytes)
{
    return bytes > 10000 ? EINTR : fallocate(fd, 0, offset, bytes) ? errno : 0;
}
int posix_fallocate64(int fd, off_t offset, off_t bytes) __attribute__((alias("posix_fallocate")));
"""
SENDS_A_LARGE_MESSAGE = """
import numpy as np, os, shm, zmqdist as dist
dist.init_process_group(timeout=20)
with shm.Segment.create(10**6) as segment:
    assert os.fstat(segment.fileno()).st_blocks * 512 >= 10**6 == segment.size
def taken():
    return os.fstat(dist.group.WORLD._member.communicator._memory._segment.fileno()).st_blocks
before = taken()
dist.wait_all([dist.irecv(np.empty(10**5), 0), dist.isend(np.ones(10**5), 0)])
assert taken() > before, "the bulk ring was not reserved"
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_memory_is_reserved_although_signals_interrupt_every_long_attempt(tmp_path):
    library = tmp_path / "impatient.so"
    compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(compiler, input=IMPATIENT_KERNEL, text=True, check=True)
    command = [sys.executable, "-c", SENDS_A_LARGE_MESSAGE]
    subprocess.run(command, env=os.environ | {"LD_PRELOAD": str(library)}, check=True, timeout=60)
