"""Every array collective against numpy, on every transport."""

import itertools
import random
import resource

import numpy as np
import pytest

import shm
import zmqdist as dist
from tests.collectives.array_cases import (
    LAYOUTS,
    MOVES,
    NUMBERS,
    OPERATIONS,
    OTHERS,
    REDUCTIONS,
    Buffer,
    Case,
    ops_for,
    reduced,
    values,
)
from tests.jobs import TRANSPORTS, needs, on_new_ranks, on_ranks, options_for
from zmqdist import ReduceOp
from zmqdist.transports.tuning import ZMQ_CHUNK

pytestmark = needs("ml_dtypes")
SETTINGS = [pytest.param(None, id="defaults"), *TRANSPORTS]


def edges():
    """The sizes of a piece, in bytes, at which this group changes its method."""
    sizes, ranks = dist.group.WORLD._member.communicator.sizes, dist.get_world_size()
    if sizes.zmq_below:
        return {ZMQ_CHUNK}
    lanes = {size // max(1, ranks - 1) // 32 * 32 for size in (sizes.mailbox, sizes.slot)}
    sliced_chunk = sizes.slot // ranks // 32 * 32 * ranks
    vector_loop, reduce_block, pipelined, gil_released = 1024, 4096, 16 * 1024, 128 * 1024
    found = {sizes.mailbox, sizes.slot, *lanes, sliced_chunk, sizes.slice_from}
    found |= {vector_loop, reduce_block, pipelined, gil_released}
    if sizes.slot < 2**16:
        found |= {2 * sizes.slot, 3 * sliced_chunk, sizes.stream_from, sizes.stream_from // ranks}
    return found


def sizes_around_every_edge():
    for turn, edge in enumerate(sorted(edges())):
        for operation, step in itertools.product(OPERATIONS, (-1, 0, 1)):
            if edge < 2**17 or step >= 0:  # the comparisons are the same; large arrays take time
                Case(operation, (edge // 4 + step,), root=turn + step, seed=turn).check()
    sizes = dist.group.WORLD._member.communicator.sizes
    if not sizes.zmq_below and sizes.stream_from < 2**25:
        Case("all_gather_single", (sizes.stream_from // 4 // dist.get_world_size() + 1,)).check()


def every_op_on_every_number():
    operations = itertools.cycle(REDUCTIONS)
    for seed, dtype in enumerate(NUMBERS):
        for op in ops_for(dtype):
            Case("all_reduce", (37,), dtype, op, seed=seed).check()
            Case(next(operations), (8209,), dtype, op, root=seed, seed=seed).check()
    for operation in REDUCTIONS:
        Case(operation, (301,), ">f8").check()


def moves_of_every_dtype():
    operations = itertools.cycle(MOVES)
    for seed, dtype in enumerate(NUMBERS + OTHERS):
        for rows in (3, 1500):
            Case(next(operations), (rows,), dtype, root=seed, seed=seed).check()


def empty_scalar_and_uneven_pieces():
    for operation in OPERATIONS:
        for shape in ((0, 5), (5, 0), (), (1,)):
            Case(operation, shape, root=1).check()
        for seed, shape in enumerate([(1, 3), (1, 3), (1, 3), (40,), (300, 2)]):
            Case(operation, shape, uneven=True, root=seed, seed=seed).check()


def views_as_inputs_and_outputs():
    for operation, (seed, layout) in itertools.product(OPERATIONS, enumerate(LAYOUTS[1:])):
        Case(operation, (5, 3, 2), layouts=(layout, "plain"), root=seed).check()
        Case(operation, (70, 31), layouts=(layout, layout), root=seed, uneven=seed > 2).check()


def inputs_that_overlap_outputs():
    rank, size = dist.get_rank(), dist.get_world_size()
    for rows, layout in itertools.product((3, 2500), ("plain", "stepped")):
        held = [values("int32", (size, rows), i) for i in range(size)]
        column = np.stack([whole[rank] for whole in held])

        buffer = Buffer(held[rank], layout)
        dist.all_to_all_single(buffer.array, buffer.array)
        buffer.verify(column)

        buffer = Buffer(held[rank], layout)
        pieces = list(buffer.array)
        dist.all_to_all(pieces, pieces)
        buffer.verify(column)

        for place in (rank, (rank + 1) % size):
            gathered = np.stack([held[i][(i + place - rank) % size] for i in range(size)])
            buffer = Buffer(held[rank], layout)
            dist.all_gather_single(buffer.array, buffer.array[place])
            buffer.verify(gathered)

            buffer = Buffer(held[rank], layout)
            pieces = list(buffer.array)
            dist.all_gather(pieces, pieces[place])
            buffer.verify(gathered)

            expected = held[rank].copy()
            expected[place] = reduced(ReduceOp.SUM, list(column))
            buffer = Buffer(held[rank], layout)
            pieces = list(buffer.array)
            dist.reduce_scatter(pieces[place], pieces)
            buffer.verify(expected)

            expected[place] = held[0][rank]
            buffer = Buffer(held[rank], layout)
            pieces = list(buffer.array)
            dist.scatter(pieces[place], None if rank else pieces)
            buffer.verify(expected)

        shifted = np.append(held[rank], np.int32(0))
        dist.reduce_scatter_single(shifted[1 : rows + 1], shifted[:-1])
        np.testing.assert_array_equal(shifted[1 : rows + 1], reduced(ReduceOp.SUM, list(column)))


def special_floats():
    specials = np.array([np.nan, np.inf, -np.inf, 0.0, 6e-8, 65504.0, -1.5])
    pieces = [
        specials[np.arange(343) // 7 ** (i % 3) % 7] for i in range(dist.get_world_size())
    ]  # every combination, among three ranks
    for dtype, op in itertools.product(("float16", "float32", "float64"), ops_for("float32")):
        array = pieces[dist.get_rank()].astype(dtype)
        dist.all_reduce(array, op)
        np.testing.assert_array_equal(array, reduced(op, [p.astype(dtype) for p in pieces]))


SCENARIOS = [
    sizes_around_every_edge,
    every_op_on_every_number,
    moves_of_every_dtype,
    empty_scalar_and_uneven_pieces,
    views_as_inputs_and_outputs,
    inputs_that_overlap_outputs,
    special_floats,
]


def transports_used_by(scenario):
    scenario()
    return {name for name, counts in dist.transport_stats().items() if counts["bytes"]}


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("size", [1, 2, 3, pytest.param(5, marks=pytest.mark.slow)])
@pytest.mark.parametrize("transport", SETTINGS)
def test_collectives_equal_numpy(transport, size, scenario):
    expected = {"zmq"} if transport == "zmq" else {"mailbox", "segment"}
    for used in on_ranks(size, transports_used_by, scenario, transport=transport):
        if transport in (None, "segment"):  # some large calls, if the kernel allows it
            used.discard("cma")
        assert used == expected if scenario is sizes_around_every_edge else used <= expected


@pytest.mark.slow
def test_the_portable_loops_equal_numpy(monkeypatch):
    def rank():
        for scenario in SCENARIOS:
            scenario()
        return shm.vector_level()

    monkeypatch.setenv("ZMQDIST_PORTABLE", "1")
    assert on_new_ranks(3, rank, transport="segment") == ["portable"] * 3


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_hundreds_of_ranks_equal_numpy_with_1024_descriptors():
    def rank():
        for operation in OPERATIONS:
            Case(operation, (3,), root=255, uneven=True).check()
        for operation in ("all_reduce", "broadcast", "all_to_all_single"):
            Case(operation, (11 if "to" in operation else 40_000,), root=17).check()
        own, size = dist.get_rank(), dist.get_world_size()
        dist.send_value(own, (own + 1) % size)
        return (dist.recv_value() + 1) % size

    def launch_with_the_usual_limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        return dist.launch(rank, 256)

    assert dist.launch(launch_with_the_usual_limit, 1) == [list(range(256))]


def random_case(choose):
    operation = choose.choice(OPERATIONS)
    dtype = choose.choice(NUMBERS if operation in REDUCTIONS else NUMBERS + OTHERS)
    shape = [choose.choice((0, 1, 2, 3, 3, 7)) for _ in range(choose.randrange(3))]
    if choose.random() < 0.7:
        shape.insert(choose.randint(0, len(shape)), int(2 ** choose.uniform(0, 10)))
    return Case(
        operation,
        tuple(shape),
        dtype,
        op=choose.choice(ops_for(dtype)),
        root=choose.randrange(64),
        uneven=choose.random() < 0.4,
        layouts=tuple(choose.choices(LAYOUTS, weights=(6, 1, 1, 1, 1, 1), k=2)),
        seed=choose.randrange(10**6),
        async_op=choose.random() < 0.25,
    )


def random_program(transport, seed, steps):
    choose, size = random.Random(seed), dist.get_world_size()
    groups = [dist.group.WORLD]
    for _ in range(3):
        options = options_for(transport)
        options._first_round = 2**32 - choose.randint(3, 40)
        members = choose.sample(range(size), choose.randint(1, size))
        groups.append(dist.new_group(members, pg_options=options, sort_ranks=False))
    pending, checked = [], 0
    for _ in range(steps):
        case, group, settle = random_case(choose), choose.choice(groups), choose.random() < 0.4
        if isinstance(group, dist.ProcessGroup):
            pending.append(case.start(group))
        while settle and pending:
            pending.pop()()
            checked += 1
    for finish in pending:
        finish()
    return checked


@pytest.mark.parametrize("transport", SETTINGS)
def test_random_programs_on_overlapping_groups_equal_numpy(transport):
    seed = [None, *TRANSPORTS].index(transport)
    assert min(on_ranks(4, random_program, transport, seed, 400, transport=transport)) > 50


@pytest.mark.slow
@pytest.mark.parametrize(("size", "seed"), [(2, 10), (5, 13)])
@pytest.mark.parametrize("transport", SETTINGS)
def test_long_random_programs_equal_numpy(transport, size, seed):
    assert min(on_ranks(size, random_program, transport, seed, 3000, transport=transport)) > 400


@pytest.mark.slow
@pytest.mark.parametrize("transport", [None, "zmq"])
def test_a_payload_just_over_two_gibibytes_arrives_whole(transport):
    count, step = 2**28 + 5, 2**22

    def holds_multiples(array, factor):
        return all(
            np.array_equal(array[at : at + step], factor * np.arange(at, min(at + step, count)))
            for at in range(0, count, step)
        )

    def rank():
        array = np.zeros(count, np.int64) if dist.get_rank() else np.arange(count)
        dist.broadcast(array, 0)
        arrived = holds_multiples(array, 1)
        dist.all_reduce(array)
        return arrived, holds_multiples(array, 2)

    assert on_new_ranks(2, rank, transport=transport) == [(True, True)] * 2
