"""The grid, and the other operations, beside gloo and both MPIs."""

import pytest

from zmqdist.base.units import KIB, MIB, format_bytes

SIZES = [8, KIB, 64 * KIB, MIB, 16 * MIB, 128 * MIB]
GRID = [("barrier", 0)] + [
    (op, n) for op in ("broadcast", "all_gather", "all_reduce") for n in SIZES
]
OTHERS = [
    *[("ping_pong", size) for size in (8, 64 * KIB, 16 * MIB)],
    *[
        (op, n)
        for op in ("reduce_scatter", "all_to_all", "all_gather_list")
        for n in (64 * KIB, 16 * MIB)
    ],
    ("all_gather_values", 0),
    ("all_reduce_value", 0),
]


@pytest.fixture
def cell(race, contender):
    def run(table, operation, size, ranks, names, how="measure"):
        for name in names:
            if name == "copy":  # of the bytes that one rank ends up with
                contender(name, ranks).prepare(
                    "copy", size * (ranks if operation == "all_gather" else 1)
                )
            else:
                contender(name, ranks).prepare(operation, size)
        row = f"{operation} {format_bytes(size)}" if size else operation
        measures = {name: getattr(contender(name, ranks), how) for name in names}
        race(table, row, measures, operation=operation, size=size)

    return run


@pytest.mark.parametrize(("operation", "size"), GRID)
def test_grid_with_2_ranks(cell, operation, size):
    names = ["zmqdist", "Open MPI", "MPICH", "gloo", "zmq transport"] + ["copy"] * bool(size)
    cell("grid", operation, size, 2, names)


@pytest.mark.parametrize(("operation", "size"), [each for each in GRID if each[1] <= 16 * MIB])
def test_grid_with_4_ranks(cell, operation, size):
    cell("oversubscribed", operation, size, 4, ["zmqdist", "Open MPI"])


@pytest.mark.parametrize(("operation", "size"), OTHERS)
def test_other_operations(cell, operation, size):
    cell("others", operation, size, 2, ["zmqdist", "Open MPI", "MPICH"])


@pytest.mark.parametrize("size", SIZES[2:])
@pytest.mark.parametrize("operation", ["all_reduce", "broadcast"])
@pytest.mark.parametrize(
    ("table", "how"), [("shared", "measure"), ("fresh", "measure_on_fresh_data")]
)
def test_shared_arrays(cell, table, how, operation, size):
    cell(table, operation, size, 2, ["zmqdist", "dist.empty", "Open MPI", "MPICH"], how)


@pytest.mark.parametrize("operation", ["all_gather", "all_to_all", "halo"])
def test_other_calls_on_fresh_data(cell, operation):
    names = ["zmqdist", "dist.empty", "Open MPI", "MPICH"]
    cell("fresh", operation, 4 * MIB, 2, names, "measure_on_fresh_data")
