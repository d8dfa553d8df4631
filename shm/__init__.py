"""POSIX shared memory: segments, and the engine that moves arrays through them.

This package imports neither zmq nor zmqdist.

segment.py   `Segment`, a piece of shared memory that does not outlive its users
claim.py     the file locks that tell a live process's segments from a dead one's
cgroup.py    a container's limits on memory and CPU time
arena.py     memory of one process's own that its peers can map, for `zmqdist.empty`
forks.py     tells the arena whether a forked child may still use an array
reentry.py   detects a signal handler or a finalizer that has interrupted guarded code
pool.py      reusable segments that one process lends to another, for RPC and the process pool
_core.pyi    what the C extension offers to Python
core.py      the part of that which zmqdist imports
boundary.py  an engine's settings, and the functions that it calls back
requests.py  what Python may know about one of the engine's requests
dtypes.py    describes unusual numpy dtypes to the C extension
csrc/        the C extension, in which each folder includes only those above it:
  base/        tuned sizes, lists and the clock
  kernels/     the copy and reduction loops
  core/        the layout of shared memory, rounds, rings, sleeping, direct access
  engine/      requests, their queues, and who makes progress on them
  python/      the bindings
"""

import os

try:
    import shm._core
except ModuleNotFoundError:
    # In the root of a checkout this unbuilt folder hides the installed one. Borrow its C core.
    import pkgutil

    __path__ = pkgutil.extend_path(__path__, __name__)
    try:
        import shm._core  # noqa: F401
    except ModuleNotFoundError:
        raise ImportError(
            "the C core of 'shm' is not built for this Python; "
            f"run 'pip install -e .' in {os.path.dirname(os.path.dirname(__file__))}"
        ) from None

from shm._core import MAX_RANKS, choose_vectors, copy, vector_level
from shm.segment import Segment, free_bytes, sweep

choose_vectors(os.environ.get("ZMQDIST_PORTABLE", "").strip().lower() in ("1", "true", "yes", "on"))

__all__ = [
    "MAX_RANKS",
    "Segment",
    "copy",
    "free_bytes",
    "sweep",
    "vector_level",
]
