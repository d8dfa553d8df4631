"""Exchanges of values and barriers, on anything that has a store's methods.

Each rank sets a key when it has finished reading, and rank 0 waits for all of those. So rank 0 may
host the store, and end as soon as its call returns.
"""

import contextlib
import math
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from zmqdist.base.units import Timeout, to_seconds
from zmqdist.errors import DistStoreError, name_ranks
from zmqdist.store.foreign import adapt

__all__ = ["barrier", "get_all", "store_timeout", "synchronize"]


@contextlib.contextmanager
def store_timeout(store: Any, timeout: Timeout) -> Iterator[None]:
    """Give a store another timeout for the length of a `with` block.

    Args:
        store: The store.
        timeout: Seconds or a `timedelta`; 0 for no limit.
    """
    seconds, before = to_seconds(timeout), getattr(store, "timeout", None)
    store.set_timeout(timedelta(seconds=0 if math.isinf(seconds) else seconds))
    try:
        yield
    finally:
        if before is not None:  # a stand-in may have the methods only
            store.set_timeout(before)


def get_all(
    store: Any, rank: int, prefix: str, size: int | None = None, *, world_size: int | None = None
) -> list[bytes]:
    """Read one key for each rank. Every rank must call this.

    Args:
        store: A store that all the ranks share.
        rank: This process's rank.
        prefix: The keys are this text followed by 0, 1, and so on.
        size: The number of ranks.
        world_size: torch's name for `size`. Give one of the two.

    Returns:
        The values, in rank order.

    Raises:
        DistStoreError: A rank did not arrive within the timeout.
    """
    if (size is None) == (world_size is None):
        raise TypeError("get_all needs either size or world_size")
    size = size or world_size or 0
    values = [store.get(f"{prefix}{other}") for other in range(size)]
    store.set(f"{prefix}{rank}.FIN", b"FIN")
    if rank == 0:
        for other in range(size):
            store.get(f"{prefix}{other}.FIN")
    return values


def synchronize(
    store: Any,
    data: bytes | str,
    rank: int,
    world_size: int,
    key_prefix: str,
    barrier_timeout: Timeout = 300,
    *,
    timeout: Timeout | None = None,
) -> list[bytes]:
    """Give every rank the data of every rank, through a store.

    Args:
        store: A store that all the ranks share.
        data: This rank's value.
        rank: This process's rank.
        world_size: The number of ranks.
        key_prefix: The start of the keys that are used. Use each prefix only once.
        barrier_timeout: Seconds or a `timedelta` for each wait.
        timeout: Another name for `barrier_timeout`.

    Returns:
        The values as bytes, in rank order.

    Raises:
        DistStoreError: A rank did not arrive within the timeout.
    """
    with store_timeout(store, barrier_timeout if timeout is None else timeout):
        store.set(f"{key_prefix}{rank}", data)
        return get_all(store, rank, key_prefix, world_size)


def barrier(
    store: Any,
    world_size: int,
    key_prefix: str,
    barrier_timeout: Timeout = 300,
    rank: int | None = None,
) -> None:
    """Wait until `world_size` processes have called this with the same prefix.

    After a timeout, a process may call it again with that prefix.

    Args:
        store: A store that all the ranks share.
        world_size: The number of callers.
        key_prefix: The start of the keys that are used. Use each prefix only once.
        barrier_timeout: Seconds or a `timedelta` for each wait.
        rank: This process's rank. With it, a timeout names the absent ranks and rank 0 leaves last.
            Without it, the first to arrive leaves last.

    Raises:
        DistStoreError: A rank did not arrive within the timeout.
    """
    with store_timeout(store, barrier_timeout):
        if rank is None:
            rank = _order_of_arrival(store, key_prefix, world_size, barrier_timeout)
        else:
            _await_ranks(store, key_prefix, world_size, rank)
        store.set(f"{key_prefix}/{rank}.FIN", b"FIN")
        if rank == 0:
            for other in range(world_size):
                store.get(f"{key_prefix}/{other}.FIN")


def _await_ranks(store: Any, key_prefix: str, world_size: int, rank: int) -> None:
    """Each rank has a key, so one that tries again does not count twice."""
    keys = [f"{key_prefix}/here/{other}" for other in range(world_size)]
    store.set(f"{key_prefix}/here/{rank}", b"")
    if store.check(keys):
        store.set(f"{key_prefix}/open", b"")
    try:
        store.get(f"{key_prefix}/open")
    except RuntimeError as error:
        if absent := [other for other, key in enumerate(keys) if not store.check([key])]:
            raise DistStoreError(
                f"timeout at the barrier {key_prefix!r}: {name_ranks(absent)} did not arrive"
            ) from error
        raise


def _order_of_arrival(store: Any, key_prefix: str, world_size: int, timeout: Timeout) -> int:
    """Wait for the others. Returns this caller's place among those that have not given up."""
    adapted, ticket = adapt(store), store.add(f"{key_prefix}/arrived", 1)
    adapted.barrier(f"{key_prefix}/here", world_size, timeout)
    adapted.append(f"{key_prefix}/tickets", f"{ticket} ")
    adapted.barrier(f"{key_prefix}/tickets", world_size, timeout)
    return sorted(map(int, store.get(f"{key_prefix}/tickets").split())).index(ticket)
