"""What programs written for torch ask about backends and about their launcher."""

from __future__ import annotations

from zmqdist.base.units import to_whole, variable
from zmqdist.rendezvous.environment import find_launcher

_OURS = ("zmqdist", "gloo")


class Backend(str):
    """The names of backends, as in torch. Only `ZMQDIST` and `GLOO` can form a group.

    Args:
        name: A backend's name. `Backend(name)` returns it in lower case.
    """

    ZMQDIST, GLOO = _OURS
    UNDEFINED, NCCL, MPI, UCC, XCCL = "undefined", "nccl", "mpi", "ucc", "xccl"

    def __new__(cls, name: str) -> str:  # type: ignore[misc]
        if not isinstance(name, str):
            raise ValueError(f"a backend's name must be a str, not {type(name).__name__}")
        return name.strip().lower()


def is_backend_available(backend: str) -> bool:
    """Find out whether `init_process_group` accepts a backend.

    Args:
        backend: The backend's name.

    Returns:
        True for "zmqdist" and "gloo", which mean the same here.
    """
    return Backend(backend).removeprefix("cpu:") in _OURS


def is_gloo_available() -> bool:
    """Return True, since a group may be formed under the name "gloo"."""
    return True


def is_nccl_available() -> bool:
    """Return False, since zmqdist is CPU only."""
    return False


def is_xccl_available() -> bool:
    """Return False, since zmqdist is CPU only."""
    return False


def is_mpi_available() -> bool:
    """Return False, since no group can be formed under the name "mpi"."""
    return False


def is_ucc_available() -> bool:
    """Return False, since no group can be formed under the name "ucc"."""
    return False


def is_torchelastic_launched() -> bool:
    """Return whether torchrun started this process, or `zmqdist run`, which sets its variables."""
    return variable("TORCHELASTIC_RUN_ID") is not None


def get_node_local_rank(fallback_rank: int | None = None) -> int:
    """Find this process's rank among those on its own host, from what its launcher has set.

    Args:
        fallback_rank: The result if no launcher has set one.

    Returns:
        The rank, which counts from 0 on each host.

    Raises:
        RuntimeError: No launcher has set one, and there is no fallback.
    """
    if text := variable("LOCAL_RANK"):
        return to_whole(text, "LOCAL_RANK")
    if (launcher := find_launcher()) and launcher.local_rank is not None:
        return launcher.local_rank
    if fallback_rank is None:
        raise RuntimeError("LOCAL_RANK is not set; use a launcher, or pass fallback_rank")
    return int(fallback_rank)


def check_backend(name: str | None, otherwise: str) -> str:
    """The name that a new group will report."""
    if name is None:
        return otherwise
    if not is_backend_available(str(name)):
        raise ValueError(
            f"backend must be 'zmqdist', 'gloo' or None, not {name!r}; zmqdist is CPU only"
        )
    return Backend(str(name)).removeprefix("cpu:")
