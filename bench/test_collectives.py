"""The grid, and the other operations, beside gloo and both MPIs."""

import pytest

from bench.libraries import COMPILED_CALLS
from bench.test_everyday import CALLS as EVERYDAY
from zmqdist.base.units import KIB, MIB, format_bytes

SIZES = [8, KIB, 64 * KIB, MIB, 16 * MIB, 128 * MIB]
GRID = [("barrier", 0)] + [
    (op, n) for op in ("broadcast", "all_gather", "all_reduce") for n in SIZES
]
OTHERS = [
    *[(op, 16 * MIB) for op in ("ping_pong", "reduce_scatter", "all_to_all")],
    *[(op, n) for op in ("sendrecv", "scan") for n in (8, 64 * KIB)],
    *[(f"{name}_values", 0) for name in ("all_gather", "all_to_all", "gather", "scatter")],
    *[(f"{name}_value", 0) for name in ("all_reduce", "broadcast", "send", "isend")],
    ("Counter", 0),
    ("Lock", 0),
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
        is_elsewhere = table == "grid" and (row, operation, size) in EVERYDAY
        race(table, row, measures, operation=operation, size=size, is_elsewhere=is_elsewhere)

    return run


@pytest.mark.parametrize(("operation", "size"), GRID)
def test_grid_with_2_ranks(cell, operation, size):
    names = ["zmqdist", "Open MPI", "MPICH", "gloo", "zmq transport"] + ["copy"] * bool(size)
    cell("grid", operation, size, 2, names)


@pytest.mark.parametrize(("operation", "size"), [c for c in GRID if c[1] in (0, 8, 16 * MIB)])
def test_grid_with_4_ranks(cell, operation, size):
    cell("oversubscribed", operation, size, 4, ["zmqdist", "Open MPI"])


@pytest.mark.parametrize(("operation", "size"), OTHERS)
def test_other_operations(cell, operation, size):
    cell("others", operation, size, 2, ["zmqdist", "Open MPI", "MPICH"])


def test_inside_numba(race, contender):
    measures = {}
    for name in ("zmqdist", "Open MPI", "MPICH"):
        contender(name, 2).prepare("numba", 0)
        measures[name] = lambda name=name: contender(name, 2).measure() / COMPILED_CALLS
    race("others", "all_reduce 8 B in numba, beside numba-mpi", measures)


@pytest.mark.parametrize(
    ("operation", "size"),
    [(op, size) for op in ("all_reduce", "broadcast") for size in SIZES[2:]]
    + [(op, 4 * MIB) for op in ("all_gather", "all_to_all", "halo")],
)
def test_on_fresh_data(cell, operation, size):
    names = ["zmqdist", "dist.empty", "Open MPI", "MPICH"]
    cell("fresh", operation, size, 2, names, "measure_on_fresh_data")
