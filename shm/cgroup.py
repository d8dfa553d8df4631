"""The limits that control groups put on this process, as in a container. Both versions are read."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator

_MEMBERSHIPS, _ROOT = "/proc/self/cgroup", "/sys/fs/cgroup"
_NO_LIMIT = 2**62  # the first version writes a number above this for none
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
"""For each version: the limit, the use, and what comes before a name in memory.stat."""


def cpu_quota() -> float:
    """How many cores' worth of time the process may use; infinite if there is no limit."""
    quotas = [math.inf]
    for folder in _folders("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # no such file, or it says "max"
                quota, period = (int(word) for name in names for word in _read(folder, name))
                quotas += [quota / period] if quota > 0 else []
    return min(quotas)


def free_memory() -> float:
    """The bytes that it can still take, counting the file cache as free; infinite if unlimited."""
    amounts = [math.inf]
    for folder in _folders("memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):
                if (limit := int(*_read(folder, limit_file))) >= _NO_LIMIT:
                    continue
                words = _read(folder, "memory.stat")
                counts = dict(zip(words[::2], map(int, words[1::2]), strict=True))
                cache = sum(counts.get(f"{prefix}{k}_file", 0) for k in ("active", "inactive"))
                amounts.append(max(0, limit - int(*_read(folder, usage_file)) + cache))
    return min(amounts)


@functools.cache
def _folders(controller: str) -> list[str]:
    """The process's group and those above it, whose limits hold too. A container often shows only
    its own, at the root."""
    return [folder for folder in _candidates(controller) if os.path.isdir(folder)]


def _candidates(controller: str) -> Iterator[str]:
    with contextlib.suppress(OSError), open(_MEMBERSHIPS, errors="surrogateescape") as memberships:
        for line in memberships:
            _, controllers, path = line.rstrip("\n").split(":", 2)
            if not controllers or controller in controllers.split(","):
                parts = [_ROOT, controllers, *filter(None, path.split("/"))]
                yield from (os.path.join(*parts[:end]) for end in range(2, len(parts) + 1))


def _read(folder: str, name: str) -> list[str]:
    with open(os.path.join(folder, name)) as file:
        return file.read().split()
