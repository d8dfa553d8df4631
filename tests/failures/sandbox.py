"""Programs run as a user would run them, with a socket folder that no other job shares."""

import contextlib
import functools
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PRELUDE = """\
import os, signal, sys, time
RANK = int(os.environ.get("RANK", -1))
"""
WITH_ZMQDIST = "import numpy as np\nimport zmqdist as dist\n"
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def state_of(pid):
    """The kernel's letter for a process; "Z" also for one that is gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return "Z"


def all_gone(pids):
    return all(state_of(pid) in "ZX" for pid in pids)


def with_own_shm(options):
    """A command's prefix, which mounts a new tmpfs over /dev/shm for that command alone."""
    mount = 'mount -t tmpfs -o "$0" tmpfs /dev/shm && exec "$@"'
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, options]


@functools.cache
def can_mount():
    command = [*with_own_shm("size=1m"), "true"]
    return bool(shutil.which("unshare")) and not subprocess.run(command, **PIPES).returncode


class Sandbox:
    def __init__(self, folder, runtime, stack):
        self.folder, self.runtime, self._stack = folder, runtime, stack

    def write(self, text, name="script.py", *, zmqdist=False):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(PRELUDE + WITH_ZMQDIST * zmqdist + textwrap.dedent(text))
        return name

    def start(self, *arguments, env=(), prefix=(), **options):
        """Python with these arguments. It is killed at the end of the test."""
        process = subprocess.Popen(
            [*prefix, sys.executable, *map(str, arguments)],
            cwd=self.folder,
            env=os.environ | {"PYTHONWARNINGS": "error"} | dict(env),
            **{"stdin": subprocess.DEVNULL, **PIPES, **options},
        )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def python(self, *arguments, seconds=60, **options):
        return finish(self.start(*arguments, **options), seconds)

    def start_job(self, size, *arguments, **options):
        return self.start("-m", "zmqdist", "run", "-n", size, *arguments, **options)

    def job(self, size, *arguments, **options):
        return finish(self.start_job(size, *arguments, **options))

    def start_rank(self, rank, size, *arguments, port=29500, **options):
        """With no launcher. The port only names the job; nothing listens on it."""
        env = {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        return self.start(*arguments, env={k: str(v) for k, v in env.items()}, **options)

    def leftovers(self):
        return sorted(path.name for path in self.runtime.rglob("*"))


def finish(process, seconds=60):
    out, err = process.communicate(timeout=seconds)
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def last_words(process, count):
    """The last word of each of the next lines of its output."""
    return [process.stdout.readline().split()[-1] for _ in range(count)]


@contextlib.contextmanager
def sandbox(folder, monkeypatch):
    with contextlib.ExitStack() as stack:
        runtime = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))  # short, for sockets
        monkeypatch.setenv("ZMQDIST_RUNTIME_DIR", runtime)
        yield Sandbox(folder, Path(runtime), stack)
