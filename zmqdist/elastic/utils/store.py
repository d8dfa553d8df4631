"""Swap values and wait for each other, on anything that has a store's methods.

Everybody checks out when done reading, and rank 0 waits for that. So rank 0 may host the store
and end as soon as the call returns.
"""

import contextlib
import math
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from zmqdist.base.units import Timeout, to_seconds
from zmqdist.errors import DistStoreError, name_ranks

__all__ = ["barrier", "get_all", "store_timeout", "synchronize"]


@contextlib.contextmanager
def store_timeout(store: Any, timeout: Timeout) -> Iterator[None]:
    """Give the store another timeout for the length of a `with` block."""
    seconds, before = to_seconds(timeout), getattr(store, "timeout", None)
    store.set_timeout(timedelta(seconds=0 if math.isinf(seconds) else seconds))
    try:
        yield
    finally:
        if before is not None:  # a stand-in may have the methods only
            store.set_timeout(before)


def get_all(store: Any, rank: int, prefix: str, size: int) -> list[bytes]:
    """The values of the keys `prefix` + 0, 1, ... Every one of the `size` ranks must call it."""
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
    """Every rank's `data`, in rank order. Use each `key_prefix` once."""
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
    """Wait for `world_size` callers. Use each `key_prefix` once.

    If they give their `rank`, a timeout names the absent ones and rank 0 leaves last. If not,
    there is no telling who hosts the store, so the first to arrive leaves last.
    """
    with store_timeout(store, barrier_timeout):
        if rank is not None:
            store.set(f"{key_prefix}/here/{rank}", b"")
        place = store.add(f"{key_prefix}/arrived", 1)
        if place == world_size:
            store.set(f"{key_prefix}/open", b"")
        try:
            store.get(f"{key_prefix}/open")
        except RuntimeError as error:
            if rank is not None and (absent := _absent(store, key_prefix, world_size)):
                raise DistStoreError(
                    f"timeout at the barrier {key_prefix!r}: {name_ranks(absent)} did not arrive"
                ) from error
            raise
        number = place - 1 if rank is None else rank
        store.set(f"{key_prefix}/{number}.FIN", b"FIN")
        if number == 0:
            for other in range(world_size):
                store.get(f"{key_prefix}/{other}.FIN")


def _absent(store: Any, key_prefix: str, world_size: int) -> list[int]:
    return [rank for rank in range(world_size) if not store.check([f"{key_prefix}/here/{rank}"])]
