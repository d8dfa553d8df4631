"""A group's one segment: its board, then its narrow rings, then room for its wide rings."""

from __future__ import annotations

import mmap
from typing import Any

import msgspec

import shm
from shm._core import Rings, rings_bytes
from zmqdist.host import folder
from zmqdist.transports import table
from zmqdist.transports.table import Sizes


class Offer(msgspec.Struct):
    """What rank 0 tells the others."""

    name: str
    sizes: Sizes
    shortage: str | None
    """Why there is no shared memory, if so. The segment is then a small file beside the sockets."""


def create(ranks: int, sizes: Sizes) -> tuple[shm.Segment, Offer]:
    try:
        segment, shortage = shm.Segment.create(_offsets(ranks, sizes)[1]), None
    except OSError as error:
        sizes, shortage = table.sizes_without_shared_memory(ranks), error.strerror or str(error)
        reserved = _offsets(ranks, sizes)[1]
        segment = folder.create_inside(lambda: shm.Segment.create(reserved, folder=folder.path()))
    segment.grow(_offsets(ranks, sizes)[2])
    return segment, Offer(segment.name, sizes, shortage)


def _offsets(ranks: int, sizes: Sizes) -> tuple[int, int, int]:
    """Where the narrow rings start, where the wide ones start, and where they end."""
    rings = shm.board_bytes(ranks, sizes.mailbox, sizes.slot)
    wide = rings + rings_bytes(ranks, sizes.ring)
    wide += -wide % mmap.PAGESIZE
    return rings, wide, wide + ranks**2 * sizes.wide_ring


class Memory:
    """One rank's mapping. It lasts until `close`, and the release of what was made from it."""

    def __init__(
        self, segment: shm.Segment, sizes: Sizes, rank: int, names: tuple[int, ...], crowded: bool
    ) -> None:
        self.sizes, self.rank, self.names = sizes, rank, names
        self._segment, self._crowded = segment, crowded
        self._rings_at, self._wide_at, end = _offsets(len(names), sizes)
        self._view = memoryview(segment.map(0, end))

    def exchange(self, hooks: Any, first_round: int = 0) -> shm.Exchange:
        sizes = self.sizes
        return shm.Exchange(
            self._view[: self._rings_at],
            self.rank,
            self.names,
            hooks,
            sizes.mailbox,
            sizes.slot,
            courier_below=sizes.zmq_below,
            slice_from=sizes.slice_from,
            stream_from=sizes.stream_from,
            crowded=self._crowded,
            first_round=first_round,
        )

    def rings(self) -> Rings:
        sizes = self.sizes
        return Rings(
            self._view[self._rings_at : self._wide_at],
            self._view[self._wide_at :],
            self.rank,
            self.names,
            sizes.ring,
            sizes.wide_ring,
            sizes.inline,
            sizes.zmq_below,
            self._crowded,
        )

    def reserve_wide_ring(self, to: int) -> bool:
        size = self.sizes.wide_ring
        try:
            self._segment.reserve(self._wide_at + (self.rank * len(self.names) + to) * size, size)
        except OSError:
            return False
        return True

    def close(self) -> None:
        self._view.release()
        self._segment.close()
