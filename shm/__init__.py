"""POSIX shared memory on its own: segments, and collectives between processes that map one."""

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

from shm._core import MAX_RANKS, board_bytes, choose_vectors, copy, vector_level
from shm.exchange import Exchange
from shm.segment import Segment, free_bytes, sweep

choose_vectors(os.environ.get("ZMQDIST_PORTABLE", "").strip().lower() in ("1", "true", "yes", "on"))

__all__ = [
    "MAX_RANKS",
    "Exchange",
    "Segment",
    "board_bytes",
    "copy",
    "free_bytes",
    "sweep",
    "vector_level",
]
