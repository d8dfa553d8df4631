"""A group's one segment: its control block, its eager rings, room for its bulk rings, and the
records with which its ranks report a long wait. A job's first group adds the wide slots."""

from __future__ import annotations

import contextlib
import mmap
import os

import msgspec

import shm
from shm.boundary import Settings, WideSlots
from shm.core import Mapping, segment_bytes
from zmqdist.diagnostics.stalls import RECORD_BYTES
from zmqdist.host.descriptors import Descriptor
from zmqdist.transports import tuning
from zmqdist.transports.tuning import Sizes


class Offer(msgspec.Struct):
    """What rank 0 tells the other ranks about the segment that it has made."""

    name: str
    sizes: Sizes
    job: str
    """The token of the job whose wide slots the group uses."""
    shortage: str | None
    """Why there is no shared memory, if so. The segment is then a small file beside the sockets."""


def create(ranks: int, sizes: Sizes, *, with_own_parts: bool, in_folder: str | None) -> shm.Segment:
    """Without `with_own_parts`, each rank must call `reserve_own_part`."""
    slots, between, rings, _, _ = _offsets(ranks, sizes)
    with contextlib.ExitStack() as on_failure:
        segment = on_failure.enter_context(shm.Segment.create(slots, folder=in_folder))
        segment.reserve(between, rings - between)
        segment.reserve(_records_offset(ranks, sizes), ranks * RECORD_BYTES)
        segment.grow(_wide_offset(ranks, sizes) + ranks * 2 * sizes.wide_slot)
        if with_own_parts:
            reserve_own_part(segment, ranks, sizes, None)
        on_failure.pop_all()
    return segment


def reserve_own_part(segment: shm.Segment, ranks: int, sizes: Sizes, rank: int | None) -> None:
    """The slots and rings that this rank writes, or all. Memory lies on the node that reserves it.

    A small group gets its eager rings now, so that it can always send once it has formed.
    """
    slots, between, rings, after, _ = _offsets(ranks, sizes)
    for start, end in [(slots, between), *[(rings, after)] * (ranks <= tuning.SMALL_GROUP)]:
        if rank is not None:
            start, end = (start + (end - start) * n // ranks for n in (rank, rank + 1))
        segment.reserve(start, end - start)


def settings_for(rank: int, global_ranks: tuple[int, ...], sizes: Sizes) -> Settings:
    fields = msgspec.structs.asdict(sizes)
    fields["socket_below"] = fields.pop("zmq_below")
    return Settings(rank, global_ranks, eager_limit=sizes.eager_limit, **fields)


def least_bytes(ranks: int, sizes: Sizes) -> int:
    return _offsets(ranks, sizes)[2]


def _offsets(ranks: int, sizes: Sizes) -> tuple[int, int, int, int, int]:
    return segment_bytes(settings_for(0, tuple(range(ranks)), sizes))


def _records_offset(ranks: int, sizes: Sizes) -> int:
    return _whole_pages(_offsets(ranks, sizes)[-1])


def _wide_offset(ranks: int, sizes: Sizes) -> int:
    return _whole_pages(_records_offset(ranks, sizes) + ranks * RECORD_BYTES)


def _whole_pages(size: int) -> int:
    return size + -size % mmap.PAGESIZE


class JobSlots:
    """The wide slots of a job's ranks. They stay mapped for as long as a group uses them."""

    def __init__(self, segment: shm.Segment, sizes: Sizes, global_ranks: tuple[int, ...]) -> None:
        self.slot, self._places = sizes.wide_slot, {rank: n for n, rank in enumerate(global_ranks)}
        self._file, self._state = Descriptor(os.dup(segment.fileno())), bytearray(4)
        self._offset = _wide_offset(len(global_ranks), sizes)
        self._memory = memoryview(Mapping(segment.fileno(), segment.size))[self._offset :]

    def for_group(self, global_ranks: tuple[int, ...]) -> WideSlots | None:
        if not self._places.keys() >= set(global_ranks):
            return None
        places = tuple(map(self._places.__getitem__, global_ranks))
        fd, stride = self._file.fileno(), 2 * self.slot
        return WideSlots(self._memory, fd, self._offset, stride, places, self._state)


class GroupMemory:
    """Maps the segment for one rank's engine. The mapping lasts until that engine has closed."""

    def __init__(
        self, segment: shm.Segment, sizes: Sizes, settings: Settings, job_slots: JobSlots | None
    ) -> None:
        wide = job_slots.for_group(settings.global_ranks) if job_slots else None
        self.sizes, self.settings = sizes, settings._replace(fd=segment.fileno(), wide_slots=wide)
        self._segment, self._job_slots = segment, job_slots
        self._records: mmap.mmap | None = None

    def map(self) -> mmap.mmap:
        return self._segment.map(0, segment_bytes(self.settings)[-1])

    def map_wait_records(self) -> mmap.mmap:
        """The mapping lasts until `close`."""
        ranks = len(self.settings.global_ranks)
        self._records = self._segment.map(_records_offset(ranks, self.sizes), ranks * RECORD_BYTES)
        return self._records

    def close(self) -> None:
        if self._records is not None:
            self._records.close()
        self._segment.close()
        self.settings, self._job_slots = self.settings._replace(wide_slots=None), None
