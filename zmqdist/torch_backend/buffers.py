"""Puts DDP's and FSDP's buffers in the arena, so that their collectives take the direct path."""

from __future__ import annotations

import functools
import math
import weakref

import torch

import shm
from shm.core import move_memory
from zmqdist.api.shared_arrays import own_arena
from zmqdist.private.torch import after_backward_pass, is_view, leaf_in_reducer
from zmqdist.process_group.member import Member
from zmqdist.process_group.single_host import SingleHostCommunicator


class Buffers:
    """For one group. Its ranks take at most a third of the shared memory that is left for them,
    since others need that too, such as a `DataLoader`'s workers."""

    def __init__(self, member: Member) -> None:
        is_useful = member.size > 1 and isinstance(member.communicator, SingleHostCommunicator)
        self._ranks, self.fewest = member.size, 2**16 if is_useful else math.inf
        """The elements of the smallest buffer that is worth any of this."""
        self._has_recycled = False
        self._taken: weakref.WeakKeyDictionary[torch.UntypedStorage, int]
        self._taken = weakref.WeakKeyDictionary()

    def allocate(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        """FSDP asks for the same sizes at every step, so their memory is kept when it is freed."""
        is_large = count >= self.fewest
        storage = self._storage(count * dtype.itemsize, is_recycled=True) if is_large else None
        if storage is None:
            return torch.empty(count, dtype=dtype, device="cpu")
        self._taken[storage], self._has_recycled = storage.nbytes(), True
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage)

    def adopt(self, tensor: torch.Tensor) -> bool:
        """Call this when a tensor's all_reduce has started. True if `BucketWork` suits it."""
        leaf = leaf_in_reducer()
        if leaf is None or leaf.dtype is not tensor.dtype:  # a compressed copy is used only once
            return False
        if tensor.untyped_storage() not in self._taken:
            # What a callback queues runs after DDP's own callback, which waits for every bucket.
            move = functools.partial(self._move, tensor, leaf)
            after_backward_pass(functools.partial(after_backward_pass, move))
        return tensor.dtype is not torch.float16  # whose future is special

    def close(self) -> None:
        if self._has_recycled:
            own_arena().free_spares()

    def _move(self, bucket: torch.Tensor, leaf: torch.Tensor) -> None:
        """DDP allocates its buckets itself, so each is moved after its first all_reduce."""
        own = bucket.untyped_storage()
        self._taken[own] = 0
        # With `gradient_as_bucket_view` the program sees the buckets. It may hold their addresses,
        # and expects a forked child to get a copy.
        if leaf.grad is None or is_view(leaf.grad) or not own.resizable():
            return
        if (storage := self._storage(own.nbytes(), is_recycled=False)) is not None:
            storage.copy_(own)
            if move_memory(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage), bucket):
                self._taken[own] = own.nbytes()

    def _storage(self, size: int, *, is_recycled: bool) -> torch.UntypedStorage | None:
        try:
            arena = own_arena()
            memory = arena.recycled(size) if is_recycled else None
            if memory is None:
                if 2 * self._ranks * (sum(self._taken.values()) + size) > shm.free_bytes():
                    return None
                memory = arena.allocate(size, is_recycled=is_recycled)
        except OSError:
            return None
        return torch.from_numpy(memory).untyped_storage()
