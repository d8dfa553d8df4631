"""Facts about the machine that tuning and rendezvous depend on."""

import functools
import math
import os

from shm import cgroup
from zmqdist.base.units import MIB, to_bytes, variable


@functools.cache
def pid_namespace() -> str:
    """Equal in two processes if an id means the same process to both."""
    with open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{boot.read().strip()}/{os.stat('/proc/self/ns/pid').st_ino}"


def host_id() -> str:
    """Equal in processes that can share memory and see each other die."""
    memory = os.stat("/dev/shm").st_dev if os.path.isdir("/dev/shm") else None
    return variable("ZMQDIST_HOST_ID") or f"{pid_namespace()}/{memory}"


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def core_count() -> int:
    """How many ranks can run at once: the usable cores, or fewer under a container's CPU quota."""
    return math.ceil(min(len(usable_cores()), cgroup.cpu_quota()))


@functools.cache
def cache_bytes(level: int) -> int:
    """The size of the second- or third-level cache, or a common size if the kernel does not say."""
    try:
        with open(f"/sys/devices/system/cpu/cpu0/cache/index{level}/size") as size:
            return to_bytes(size.read(), "a cache's size")
    except (OSError, ValueError):
        return {2: MIB, 3: 32 * MIB}[level]
