"""How many more files this process may open. ZeroMQ aborts the process when it runs out."""

import os
import resource

from zmqdist.errors import DistNetworkError

_RESERVE = 32  # for the connections that peers open without asking


def make_room_for(count: int, what: str) -> None:
    """Raise this process's limit, as far as it may, if it cannot open so many more."""
    limit, highest = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = len(os.listdir("/proc/self/fd")) + count + 2 * _RESERVE
    if needed - _RESERVE > highest:
        raise DistNetworkError(
            f"{what} need about {needed} open files, but the limit is {highest}; "
            "raise it with ulimit -n"
        )
    if needed > limit:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(2 * needed, highest), highest))


def require_descriptors(who: str = "this process") -> None:
    """Refuse to open a socket, or to take on a client, when the limit is near."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    try:
        used = len(os.listdir("/proc/self/fd"))
    except OSError:  # not even one is left
        used = limit
    if limit - used < _RESERVE:
        raise DistNetworkError(
            f"{who} has too many open files: {used} of the {limit} that it may have, and zmqdist "
            f"keeps {_RESERVE} in reserve; close some, or raise the limit with ulimit -n"
        )
