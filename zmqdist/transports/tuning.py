"""The table that picks a transport, and every tuned size that Python uses.

The sizes that are compiled into the engine are in shm/csrc/base/tuning.h. bench/sweep.py times the
alternatives for those in `Sizes`.

| The largest piece of a call    | Transport |
|--------------------------------|-----------|
| below `zmq_below`              | zmq       |
| otherwise, up to `mailbox`     | mailbox   |
| larger                         | segment   |

From `direct_from`, arrays from `empty` take the transport direct instead. From `kernel_from`, other
arrays take cma, which is `process_vm_readv`, in the calls where that is faster: a scatter, an
all_to_all among three or more ranks, and a non-blocking send that starts beside a pending receive.

Where each peer gets a different piece, they share the mailbox, so its limit is divided by their
number. The engine makes the two comparisons, to keep Python out of small calls.
"""

import itertools
import sys
from collections.abc import Sequence

import msgspec

from zmqdist.base.units import KIB, MIB
from zmqdist.host.machine import cache_bytes

TRANSPORTS = ("zmq", "mailbox", "segment", "direct", "cma")

DEFAULT_THRESHOLD = 0  # the mailbox beats ZeroMQ at every size
ALWAYS = sys.maxsize
ZMQ_CHUNK = 1 * MIB

OUT_OF_BAND_FROM = 4 * KIB
"""A smaller array costs less inside an object's pickle stream than beside it."""
MOVE_TENSOR_FROM = 64 * KIB
"""A smaller received tensor is copied into its storage; a larger one takes over the memory."""
LOAN_FROM = 128 * KIB
"""From this size an RPC's arrays go faster in a loan than in frames; see bench/test_rpc.py."""
SHARE_ARGUMENT_FROM = 64 * KIB
"""A launched function's arrays of this size are mapped by the ranks, and not copied by each."""
STREAM_ALWAYS_FROM = 12 * MIB
"""Copies of this size are written past the cache, however large the cache claims to be."""

_FIRST_BUDGET = 16 * MIB
_SUBGROUP_BUDGET = 2 * MIB
_LEAST_BUDGET = 128 * KIB
_BUDGET_IS_FOR_RANKS = 64  # a larger group's budget grows with its ranks

_WIDE_SHARE, _WIDEST_SLOT = 32 * KIB, 4 * MIB

SMALL_GROUP = 8
"""Up to this many ranks, every pair's eager ring is reserved when the group forms."""
_TREE_FROM_RANKS, _FAN_IN = 33, 8


class Sizes(msgspec.Struct, frozen=True):
    """In bytes, except for two counts. Rank 0 chooses them for the whole group."""

    zmq_below: int
    mailbox: int
    slot: int
    """A chunk: the most that a rank stages in one round."""
    slice_from: int
    """From here on each rank reduces only a slice of each chunk."""
    wide_slot: int
    """What a large call uses instead, if it can have the slots that the job's groups share."""
    ranks_per_node: int
    """0 unless the ranks lie on several NUMA nodes, in runs of this length."""
    stream_from: int
    """A call whose inputs and outputs add up to this much writes its outputs past the cache."""
    direct_from: int
    kernel_from: int
    fan_in: int
    """If not 0, ranks arrive at a round through a tree with so many children for each node."""
    eager_ring: int
    """For each pair of ranks: `send`'s mailbox."""
    bulk_ring: int
    """For each pair of ranks that has sent more than fits there: `send`'s segment."""

    def transport_for(self, piece: int, mailbox: int) -> str:
        return TRANSPORTS[0 if piece < self.zmq_below else 1 if piece <= mailbox else 2]

    @property
    def eager_limit(self) -> int:
        """The largest message that goes through the eager ring."""
        return min(self.mailbox, self.eager_ring // 4)


def budget_for(ranks: int, earlier_groups: int, free: int) -> int:
    """The memory for a new group's slots. Later groups get less, so that a hundred fit in 64 MB."""
    share = _SUBGROUP_BUDGET >> (earlier_groups - 1) // 2 if earlier_groups else _FIRST_BUDGET
    return min(max(share, _LEAST_BUDGET) * max(1, ranks // _BUDGET_IS_FOR_RANKS), free // 4)


def wide_slot_for(ranks: int, most: int) -> int:
    """A slot is divided among the ranks, and a share should not be so small that rounds show."""
    return _power_of_two(max(ranks * _WIDE_SHARE, _chunk()), 4 * KIB, min(most, _WIDEST_SLOT))


def most_for_wide_slots(ranks: int, free: int) -> int:
    return free // 4 // (2 * ranks)


def ranks_per_node(nodes: Sequence[int | None]) -> int:
    """From each rank's NUMA node, which is None if it may run on several."""
    runs = [len(list(run)) for _, run in itertools.groupby(nodes)]
    is_regular = None not in nodes and len(runs) > 1 and len(set(runs)) == 1
    return runs[0] if is_regular and runs[0] > 1 else 0


def _chunk() -> int:
    """A chunk's source, slot and target should fit in the core's own cache together, unless that
    makes it so small that the rounds between chunks begin to show."""
    return max(cache_bytes(2) // 3, 256 * KIB)


def sizes_for(ranks: int, threshold: int, budget: int) -> Sizes:
    chunk = _chunk()
    slot = _power_of_two(budget // (2 * ranks), max(4 * KIB, 64 * ranks), chunk)
    has_tree = ranks >= _TREE_FROM_RANKS
    pairs = ranks * min(ranks, SMALL_GROUP)  # in a larger group, most pairs never talk
    # A virtual machine reports a whole last cache, although it shares that with others.
    cache_share = min(cache_bytes(3) // ranks * 3 // 4, STREAM_ALWAYS_FROM)
    return Sizes(
        zmq_below=min(threshold, ALWAYS),
        mailbox=_power_of_two(slot // 8, 1 * KIB, 8 * KIB),
        slot=slot,
        wide_slot=0,
        ranks_per_node=0,
        # Slices cost a round more, and save reading every rank's whole chunk.
        slice_from=1 if has_tree else 2 * chunk // max(1, ranks - 1) ** 2,
        direct_from=32 * KIB,
        kernel_from=1 * MIB,
        fan_in=_FAN_IN if has_tree else 0,
        stream_from=cache_share,
        eager_ring=_power_of_two(budget // (8 * pairs), 128, 32 * KIB),
        bulk_ring=_power_of_two(budget // pairs, 4 * KIB, 2 * chunk),
    )


def sizes_without_shared_memory(ranks: int) -> Sizes:
    """Enough for the rounds that order and check the calls; every payload goes by ZeroMQ."""
    return msgspec.structs.replace(sizes_for(ranks, ALWAYS, _LEAST_BUDGET), slot=0)


def _power_of_two(size: int, least: int, most: int) -> int:
    return 1 << max(least, min(size, most)).bit_length() - 1
