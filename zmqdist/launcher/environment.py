"""A launched process's share of the cores, and the variables that it gets unless they are set."""

import contextlib
import os
from collections.abc import Iterator

from zmqdist.base.units import variable
from zmqdist.host import topology
from zmqdist.host.machine import core_count

THREAD_VARIABLES = ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS")
"""OpenBLAS, MKL, BLIS, numexpr and torch all follow the first."""


def cores_to_share() -> int:
    """All that this process may use, unless its own launcher has given it a share."""
    own = variable("ZMQDIST_THREADS") or ""
    return max(1, min(core_count(), int(own))) if own.isdecimal() else core_count()


def environment_for(processes: int) -> dict[str, str]:
    """For each of so many processes. A variable that equals our own share is not the user's."""
    cores = min(cores_to_share(), sum(map(len, topology.current())))  # without hyperthreads
    own, share = variable("ZMQDIST_THREADS"), str(max(1, cores // processes))
    seed = int.from_bytes(os.urandom(4), "little") or 1  # so that all order their sets alike
    return {
        **os.environ,
        **{name: share for name in THREAD_VARIABLES if variable(name) in (None, own)},
        "ZMQDIST_THREADS": share,
        "PYTHONHASHSEED": variable("PYTHONHASHSEED") or str(seed),
        "PYTHONUNBUFFERED": variable("PYTHONUNBUFFERED") or "1",
    }


@contextlib.contextmanager
def on_cpus(cpus: list[int] | None) -> Iterator[None]:
    """Bind the processes that this thread starts in the block, from their first instruction."""
    with contextlib.ExitStack() as stack:
        if cpus:
            stack.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
            os.sched_setaffinity(0, cpus)
        yield
