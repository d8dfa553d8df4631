"""Ranks whose calls differ all hear who passed what, lose nothing, and can go on."""

import numpy as np
import pytest

import zmqdist as dist
from tests.jobs import TRANSPORTS, on_ranks
from zmqdist import ReduceOp

SIZE = 3


class Arrays:
    """Hands out arrays, and remembers what they held."""

    def __init__(self):
        self._made = []

    def __call__(self, *shape, dtype="float64"):
        start = 1000 * dist.get_rank() + 10 * len(self._made)
        array = np.arange(start, start + np.prod(shape)).astype(dtype).reshape(shape)
        self._made.append((array, array.copy()))
        return array

    def each(self, *shape):
        return [self(*shape) for _ in range(SIZE)]

    def are_unchanged(self):
        return all(np.array_equal(array, before) for array, before in self._made)


# What the message holds, and the call. `odd` is true on rank 2 alone, and `new` makes an array.
CALLS = {
    "rank 2 passed float64[2], src=1; ranks 0 and 1 passed float64[1], src=2": (
        lambda odd, new: dist.broadcast(new(2 if odd else 1), 1 if odd else 2)
    ),
    "rank 2 passed int64[128], op=SUM; ranks 0 and 1 passed float64[128], op=SUM": (
        lambda odd, new: dist.all_reduce(new(128, dtype="int64" if odd else "float64"))
    ),
    "rank 2 passed float64[3, 2]": lambda odd, new: dist.all_reduce(
        new(3, 2) if odd else new(2, 3)
    ),
    "rank 2 passed float64[4], op=MAX": lambda odd, new: dist.all_reduce(
        new(4), ReduceOp.MAX if odd else ReduceOp.SUM
    ),
    "rank 2 passed float64[4], src=1": lambda odd, new: dist.broadcast(new(4), int(odd)),
    "op=SUM, dst=2": lambda odd, new: dist.reduce(new(4), 2 * odd),
    "rank 2 called broadcast(float64[4], src=0); ranks 0 and 1 called all_reduce(": (
        lambda odd, new: dist.broadcast(new(4), 0) if odd else dist.all_reduce(new(4))
    ),
    "rank 2 called barrier;": lambda odd, new: dist.barrier() if odd else dist.all_reduce(new(0)),
    "rank 2 called all_gather_values": lambda odd, new: (
        dist.all_gather_values(1) if odd else dist.all_reduce(new(4))
    ),
    "rank 2 passed float64[300000]": lambda odd, new: dist.all_reduce(new(300_000 if odd else 4)),
    "rank 2 passed float64[5], src=0": lambda odd, new: dist.broadcast(
        new(5 if odd else 300_000), 0
    ),
    "rank 2 passed float64[300001]": lambda odd, new: dist.all_reduce(new(300_000 + odd)),
    "rank 2 passed datetime64[s][4]": lambda odd, new: dist.broadcast(
        new(4, dtype="M8[s]" if odd else "M8[ms]"), 0
    ),
    "rank 2 passed >i4[4]": lambda odd, new: dist.broadcast(
        new(4, dtype=">i4" if odd else "<i4"), 0
    ),
    "rank 2 passed float64[3, 4]": lambda odd, new: dist.all_reduce(
        new(4, 3).T if odd else new(4, 3)
    ),
    "rank 2 passed output=[3 x float64[5]], input=float64[5]": lambda odd, new: dist.all_gather(
        new.each(4 + odd), new(4 + odd)
    ),
    "rank 2 passed output=float64[15]": lambda odd, new: dist.all_gather_single(
        new(SIZE * (4 + odd)), new(4 + odd)
    ),
    "rank 2 passed input=float64[5], dst=0": lambda odd, new: dist.gather(
        new(4 + odd), None if dist.get_rank() else new.each(4)
    ),
    "rank 2 passed output=float64[5], src=0": lambda odd, new: dist.scatter(
        new(4 + odd), None if dist.get_rank() else new.each(4)
    ),
    "rank 2 passed output=float64[5], input=[3 x": lambda odd, new: dist.reduce_scatter(
        new(4 + odd), new.each(4 + odd)
    ),
    "input=float64[12], op=MIN": lambda odd, new: dist.reduce_scatter_single(
        new(4), new(12), ReduceOp.MIN if odd else ReduceOp.SUM
    ),
    "input=[3 x float64[5]]": lambda odd, new: dist.all_to_all(new.each(4), new.each(4 + odd)),
    "what one rank sends is not what another expects": lambda odd, new: dist.all_to_all_single(
        new(6), new(6), [1, 2, 3], [1, 2, 3]
    ),
    "rank 2 passed float64[8]": lambda odd, new: dist.all_reduce(
        new(7 + odd), async_op=True
    ).wait(),
}


def make_every_mistake():
    rank, messages = dist.get_rank(), []
    for expected, call in CALLS.items():
        arrays = Arrays()
        with pytest.raises(dist.MismatchError) as caught:
            call(rank == 2, arrays)
        assert expected in str(caught.value), f"{expected!r} is not in {caught.value}"
        assert arrays.are_unchanged(), expected
        messages.append(str(caught.value).partition(": ")[2])

        array = np.arange(5) * 10**rank
        dist.all_reduce(array)
        assert array.tolist() == [0, 111, 222, 333, 444], expected
    return messages


@pytest.mark.parametrize("transport", [None, *TRANSPORTS, "split"])
def test_every_rank_is_told_who_passed_what_and_the_next_call_works(transport, monkeypatch):
    if transport == "split":
        monkeypatch.setenv("ZMQDIST_SHM_THRESHOLD", "64KiB")
        transport = None
    first, *others = on_ranks(SIZE, make_every_mistake, transport=transport)
    assert others == [first, first]


def test_a_mismatch_names_the_call_the_group_and_global_ranks():
    def rank():
        group = dist.new_group([1, 2], group_desc="pair")
        if dist.get_rank() == 0:
            return None
        dist.barrier(group)
        with pytest.raises(dist.MismatchError) as caught:
            dist.broadcast(np.zeros(2), dist.get_rank(), group)
        return str(caught.value)

    message = (
        "broadcast #2 on group 'pair': "
        "rank 1 passed float64[2], src=1; rank 2 passed float64[2], src=2"
    )
    assert on_ranks(SIZE, rank) == [None, message, message]
