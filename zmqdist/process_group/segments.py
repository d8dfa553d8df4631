"""Rank 0 sizes and makes a new group's segment, and the other ranks attach to it."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

import msgspec
from msgspec.msgpack import decode, encode

import shm
from zmqdist.host import folder
from zmqdist.process_group.options import Options
from zmqdist.rendezvous.protocol import Rendezvous
from zmqdist.transports import shm as shm_transport
from zmqdist.transports import tuning
from zmqdist.transports.shm import Offer


class Plan(NamedTuple):
    nodes: list[int | None]
    """The NUMA node that each rank is bound to."""
    options: Options
    earlier_groups: int
    job: str
    widest: int | None
    """The size of the job's wide slots; None if this group is to make them."""

    def spans_nodes(self) -> bool:
        return len(set(self.nodes)) > 1

    def sizes(self) -> tuning.Sizes:
        ranks, free = len(self.nodes), shm.free_bytes()
        budget = tuning.budget_for(ranks, self.earlier_groups, free)
        widest = tuning.most_for_wide_slots(ranks, free) if self.widest is None else self.widest
        chosen = {
            "wide_slot": tuning.wide_slot_for(ranks, widest) if widest else 0,
            "ranks_per_node": tuning.ranks_per_node(self.nodes),
        }
        sizes = tuning.sizes_for(ranks, self.options.threshold, budget)
        sizes = msgspec.structs.replace(sizes, **chosen | self.options._sizes)
        is_too_wide = self.widest is not None and sizes.wide_slot > self.widest
        return msgspec.structs.replace(sizes, wide_slot=0) if is_too_wide else sizes


def share_segment(
    rendezvous: Rendezvous, rank: int, plan: Plan, shortage: str | None = None
) -> tuple[shm.Segment, Offer]:
    with contextlib.ExitStack() as on_failure:
        if rank == 0:
            segment, offer = _create(plan, shortage)
            on_failure.enter_context(segment)
            rendezvous.broadcast(encode(offer))
        else:
            offer = decode(rendezvous.broadcast(b""), type=Offer)
            try:
                segment = on_failure.enter_context(shm.Segment.attach(offer.name))
            except FileNotFoundError:
                rendezvous.await_failure()  # a rank that has failed has removed the segment
        if plan.spans_nodes() and not offer.shortage:
            problems = rendezvous.all_gather(_reserve_own_part(segment, offer, rank, plan))
            if any(problems):
                on_failure.close()
                return share_segment(rendezvous, rank, plan, max(problems).decode())
        on_failure.pop_all()
    return segment, offer


def _create(plan: Plan, shortage: str | None) -> tuple[shm.Segment, Offer]:
    ranks = len(plan.nodes)
    if not shortage:
        sizes, whole = plan.sizes(), not plan.spans_nodes()
        try:
            segment = shm_transport.create(ranks, sizes, with_own_parts=whole, in_folder=None)
            return segment, Offer(segment.name, sizes, plan.job, None)
        except OSError as error:
            shortage = error.strerror or str(error)
    sizes = tuning.sizes_without_shared_memory(ranks)
    segment = folder.create_inside(
        lambda: shm_transport.create(ranks, sizes, with_own_parts=True, in_folder=folder.path())
    )
    return segment, Offer(segment.name, sizes, plan.job, shortage)


def _reserve_own_part(segment: shm.Segment, offer: Offer, rank: int, plan: Plan) -> bytes:
    """Returns why that failed, if it did."""
    try:
        shm_transport.reserve_own_part(segment, len(plan.nodes), offer.sizes, rank)
    except OSError as error:
        return (error.strerror or str(error)).encode()
    return b""
