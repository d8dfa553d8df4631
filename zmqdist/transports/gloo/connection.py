"""torch's gloo, on numpy arrays of bytes. The only file of this package that imports torch."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed

from zmqdist.base import clock
from zmqdist.base.arrays import Array
from zmqdist.store.base import Store

_LONGEST_SECONDS = 10 * 365 * 86400
_UNUSED_TAG = 2**31 - 1


class GlooError(Exception):
    """Whatever gloo raised. It knows addresses, not ranks."""


class _StoreForTorch(torch.distributed.Store):  # type: ignore[name-defined,misc]
    """As much of a store as gloo needs to connect."""

    def __init__(self, store: Store) -> None:
        super().__init__()
        self._store = store

    def set(self, key: str, value: Any) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> bytes:
        return self._store.get(key)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        self._store.wait(keys, timeout)


class Connection:
    """One gloo group. `deadline`, on the monotonic clock, bounds its collectives if it is set."""

    def __init__(self, store: Store, rank: int, size: int, seconds: float) -> None:
        self.rank, self.size, self.seconds = rank, size, seconds
        self.deadline: float | None = None
        self._store = _StoreForTorch(store)  # gloo does not keep its Python half alive
        timeout = timedelta(seconds=min(seconds, _LONGEST_SECONDS))
        self._group: Any = torch.distributed.ProcessGroupGloo(self._store, rank, size, timeout)

    def set_timeout(self, seconds: float) -> None:
        self.seconds = seconds
        if (group := self._group) is not None:
            group.set_timeout(timedelta(seconds=min(seconds, _LONGEST_SECONDS)))

    def broadcast_each(self, blocks: Sequence[tuple[Array, int]]) -> None:
        """Each block from its root."""
        works = [
            self._start("broadcast", _tensor(block), root) for block, root in blocks if block.size
        ]
        for work in works:
            self._finish(work)

    def sum(self, array: Array) -> None:
        self._finish(self._start("allreduce", _tensor(array)))

    def all_to_all(self, sends: Sequence[Array], sizes: Sequence[int]) -> list[Array]:
        """Send each rank its piece, and return the pieces of these sizes that they sent."""
        received = np.empty(sum(sizes), np.uint8)
        output, input = _tensor(received), _tensor(np.concatenate(sends))
        lengths = [len(piece) for piece in sends]
        self._finish(self._start("alltoall_base", output, input, list(sizes), lengths))
        return np.split(received, np.cumsum(sizes)[:-1])

    def send(self, data: Array, to: int) -> None:
        """These two wait without limit, since a timeout in gloo closes every connection."""
        _wait(self._start("send", [_tensor(data)], to, 0), _LONGEST_SECONDS)

    def receive(self, into: Array, source: int) -> None:
        _wait(self._start("recv", [_tensor(into)], source, 0), _LONGEST_SECONDS)

    def disconnect(self) -> None:
        """Close the connections, even while other threads wait on them, by provoking a timeout."""
        for peer in set(range(self.size)) - {self.rank}:
            with contextlib.suppress(GlooError):
                _wait(self._start("recv", [torch.empty(1, device="cpu")], peer, _UNUSED_TAG), 0)
        self._group = None

    def _start(self, method: str, *arguments: Any) -> Any:
        if (group := self._group) is None:
            raise GlooError("the group has been closed")
        try:
            return getattr(group, method)(*arguments)
        except RuntimeError as error:
            raise GlooError(str(error)) from None

    def _finish(self, work: Any) -> None:
        _wait(
            work, _LONGEST_SECONDS if self.deadline is None else self.deadline - clock.monotonic()
        )


def _wait(work: Any, seconds: float) -> None:
    try:
        work.wait(timedelta(seconds=max(seconds, 0.001)))  # to torch, zero means no limit
    except RuntimeError as error:
        raise GlooError(str(error)) from None


def _tensor(array: Array) -> torch.Tensor:
    return torch.from_numpy(array if array.flags.writeable else array.copy())
