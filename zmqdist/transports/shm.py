"""A group's one segment: its control block, its eager rings, room for its bulk rings, and last
the records with which its ranks report a long wait."""

from __future__ import annotations

import contextlib
import mmap
from typing import Any, TypeVar

import msgspec

import shm
from shm._core import Engine, Request, rings_bytes
from zmqdist.diagnostics.stalls import RECORD_BYTES
from zmqdist.host import folder
from zmqdist.transports import tuning
from zmqdist.transports.tuning import Sizes

_Work = TypeVar("_Work", bound=Request)


class Offer(msgspec.Struct):
    """What rank 0 tells the other ranks about the segment that it has made."""

    name: str
    sizes: Sizes
    shortage: str | None
    """Why there is no shared memory, if so. The segment is then a small file beside the sockets."""


def create(ranks: int, sizes: Sizes) -> tuple[shm.Segment, Offer]:
    try:
        segment, shortage = _create_segment(ranks, sizes, None), None
    except OSError as error:
        sizes, shortage = tuning.sizes_without_shared_memory(ranks), error.strerror or str(error)
        segment = folder.create_inside(lambda: _create_segment(ranks, sizes, folder.path()))
    return segment, Offer(segment.name, sizes, shortage)


def _create_segment(ranks: int, sizes: Sizes, in_folder: str | None) -> shm.Segment:
    with contextlib.ExitStack() as on_failure:
        segment = shm.Segment.create(_reserved_bytes(ranks, sizes), folder=in_folder)
        on_failure.enter_context(segment)
        segment.reserve(_records_offset(ranks, sizes), ranks * RECORD_BYTES)
        on_failure.pop_all()
    return segment


def _records_offset(ranks: int, sizes: Sizes) -> int:
    size = _mapped_bytes(ranks, sizes)
    return size + -size % mmap.PAGESIZE


def _reserved_bytes(ranks: int, sizes: Sizes) -> int:
    """A small group gets its eager rings now, so that it can always send once it has formed."""
    needed, with_eager_rings = rings_bytes(ranks, sizes.eager_ring)
    rings = with_eager_rings if ranks <= tuning.SMALL_GROUP else needed
    return shm.board_bytes(ranks, sizes.mailbox, sizes.slot) + rings


def _mapped_bytes(ranks: int, sizes: Sizes) -> int:
    """The engine reserves each of the other rings when it first needs it."""
    rings = rings_bytes(ranks, sizes.eager_ring)[1] + ranks**2 * sizes.bulk_ring
    return shm.board_bytes(ranks, sizes.mailbox, sizes.slot) + rings


class GroupMemory:
    """Maps the segment for one rank's engine. The mapping lasts until that engine has closed."""

    def __init__(
        self,
        segment: shm.Segment,
        sizes: Sizes,
        rank: int,
        global_ranks: tuple[int, ...],
        oversubscribed: bool,
    ) -> None:
        self.sizes = sizes
        self._segment, self._rank, self._global_ranks = segment, rank, global_ranks
        self._oversubscribed = oversubscribed
        self._records: mmap.mmap | None = None

    def engine(
        self, hooks: Any, checks: Any, work_type: type[_Work], first_round: int, traced: bool
    ) -> Engine[_Work]:
        sizes = self.sizes
        mapping = self._segment.map(0, _mapped_bytes(len(self._global_ranks), sizes))
        return Engine(
            *(mapping, self._rank, self._global_ranks, hooks, checks, sizes.mailbox, sizes.slot),
            work_type=work_type,
            eager_bytes=sizes.eager_ring,
            bulk_bytes=sizes.bulk_ring,
            eager_limit=sizes.eager_limit,
            fd=self._segment.fileno(),
            external_below=sizes.zmq_below,
            slice_from=sizes.slice_from,
            stream_from=sizes.stream_from,
            direct_from=sizes.direct_from,
            kernel_from=sizes.kernel_from,
            fan_in=sizes.fan_in,
            oversubscribed=self._oversubscribed,
            first_round=first_round,
            traced=traced,
        )

    def map_wait_records(self) -> mmap.mmap:
        """The mapping lasts until `close`."""
        ranks = len(self._global_ranks)
        self._records = self._segment.map(_records_offset(ranks, self.sizes), ranks * RECORD_BYTES)
        return self._records

    def close(self) -> None:
        if self._records is not None:
            self._records.close()
        self._segment.close()
