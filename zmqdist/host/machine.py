"""Facts about the machine that tuning and rendezvous depend on."""

import functools
import math
import os

from shm import cgroup
from zmqdist.base.units import MIB, as_ascii, to_bytes, variable


@functools.cache
def pid_namespace() -> str:
    """Equal in two processes if an id means the same process to both."""
    return f"{_boot_id()}/{namespace_number('pid')}"


def namespace_number(kind: str) -> int:
    """The inode of one of this process's namespaces, or 0 if the kernel does not number them.

    Older versions of gVisor make up a new number at each look.
    """
    try:
        first, second = (os.stat(f"/proc/self/ns/{kind}").st_ino for _ in range(2))
    except FileNotFoundError:  # the kernel was built without this kind
        return 0
    return first if first == second else 0


def _boot_id() -> str:
    """Where there is none, as in older versions of gVisor, the moment at which /proc was made."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            return boot.read().strip()
    except (FileNotFoundError, PermissionError):
        return str(os.stat("/proc").st_ctime_ns)


def host_id() -> str:
    """Equal in processes that can share memory and see each other die."""
    memory = os.stat("/dev/shm").st_dev if os.path.isdir("/dev/shm") else None
    return as_ascii(variable("ZMQDIST_HOST_ID") or f"{pid_namespace()}/{memory}")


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
