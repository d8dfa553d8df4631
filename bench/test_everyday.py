"""The calls that programs make every day, on each path into zmqdist, beside both MPIs."""

import pytest

from zmqdist.base.units import KIB, MIB, format_bytes

NAMES = ["zmqdist", "tensors", "torch.distributed", "Open MPI", "MPICH"]
ON_ARRAYS = {
    "all_reduce": "all_reduce",
    "async_all_reduce": "async all_reduce",
    "ping_pong": "ping-pong",
    "halo": "halo",
    "all_to_all": "all_to_all",
    "reduce_scatter": "reduce_scatter",
}
CALLS = [
    *[
        (f"{label} {format_bytes(size)}", operation, size)
        for operation, label in ON_ARRAYS.items()
        for size in (8, 64 * KIB, 4 * MIB)
    ],
    ("broadcast a small dict", "broadcast_object", 0),
    ("all_gather a small dict", "all_gather_object", 0),
    ("broadcast a dict of 4 MiB", "broadcast_object", 4 * MIB),
]


@pytest.mark.parametrize(("row", "operation", "size"), CALLS, ids=[row for row, *_ in CALLS])
def test_everyday_calls(race, contender, row, operation, size):
    calls = 2 if operation == "ping_pong" else 1  # there and back
    measures = {}
    for name in NAMES:
        contender(name, 2).prepare(operation, size)
        measures[name] = lambda name=name: calls * contender(name, 2).measure()
    race("everyday", row, measures)
