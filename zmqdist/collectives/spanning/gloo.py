"""torch's gloo, on numpy arrays of bytes. The only part of this package that imports torch."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed

from zmqdist.store.base import Store
from zmqdist.tensors import Array

_LONGEST_WAIT = 10 * 365 * 86400


class GlooError(Exception):
    """Whatever gloo raised. It knows addresses, not ranks."""


class _StoreForTorch(torch._C._distributed_c10d.Store):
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


class Gloo:
    def __init__(self, store: Store, rank: int, size: int, seconds: float) -> None:
        self._store = _StoreForTorch(store)  # gloo does not keep its Python half alive
        timeout = timedelta(seconds=min(seconds, _LONGEST_WAIT))
        self._group: Any = torch.distributed.ProcessGroupGloo(self._store, rank, size, timeout)

    def broadcast_each(self, blocks: Sequence[tuple[Array, int]]) -> None:
        """Each block from its root."""
        works = [
            self._start("broadcast", _tensor(block), root) for block, root in blocks if block.size
        ]
        for work in works:
            wait(work)

    def sum(self, array: Array) -> None:
        wait(self._start("allreduce", _tensor(array)))

    def all_to_all(self, sends: Sequence[Array], sizes: Sequence[int]) -> list[Array]:
        """Send each rank its piece, and return the pieces of these sizes that they sent."""
        received = np.empty(sum(sizes), np.uint8)
        output, input = _tensor(received), _tensor(np.concatenate(sends))
        wait(self._start("alltoall_base", output, input, list(sizes), [len(s) for s in sends]))
        return np.split(received, np.cumsum(sizes)[:-1])

    def send(self, data: Array, to: int, tag: int) -> Any:
        return self._start("send", [_tensor(data)], to, tag)

    def receive(self, into: Array, source: int | None, tag: int) -> Any:
        if source is None:
            return self._start("recv_anysource", [_tensor(into)], tag)
        return self._start("recv", [_tensor(into)], source, tag)

    def close(self) -> None:
        """Breaks the connections, which is how the other hosts learn of a failure here."""
        self._group = None

    def _start(self, method: str, *arguments: Any) -> Any:
        if self._group is None:
            raise GlooError("the group has been closed")
        try:
            return getattr(self._group, method)(*arguments)
        except RuntimeError as error:
            raise GlooError(str(error)) from None


def wait(work: Any) -> None:
    try:
        work.wait()
    except RuntimeError as error:
        raise GlooError(str(error)) from None


def _tensor(array: Array) -> torch.Tensor:
    return torch.from_numpy(array if array.flags.writeable else array.copy())
