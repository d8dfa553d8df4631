"""One call of any array collective, checked against numpy. Every rank can work out every input."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import zmqdist as dist
from zmqdist import ReduceOp

MOVES = (
    "broadcast",
    "all_gather",
    "all_gather_single",
    "gather",
    "scatter",
    "all_to_all",
    "all_to_all_single",
)
REDUCTIONS = ("all_reduce", "reduce", "reduce_scatter", "reduce_scatter_single")
OPERATIONS = MOVES + REDUCTIONS

INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
FLOATS = ("float16", "bfloat16", "float32", "float64", "longdouble")
COMPLEXES = ("complex64", "complex128", "clongdouble")
NUMBERS = ("bool", *INTEGERS, *FLOATS, *COMPLEXES)
OTHERS = ("datetime64[ms]", "timedelta64[s]", "S3", "U5", "V7", "i2,f8,S3", ">i4")
LAYOUTS = ("plain", "transposed", "stepped", "reversed", "fortran", "unaligned")

_FUNCTIONS = {
    ReduceOp.SUM: np.add,
    ReduceOp.AVG: np.add,
    ReduceOp.PRODUCT: np.multiply,
    ReduceOp.MIN: np.minimum,
    ReduceOp.MAX: np.maximum,
    ReduceOp.BAND: np.bitwise_and,
    ReduceOp.BOR: np.bitwise_or,
    ReduceOp.BXOR: np.bitwise_xor,
}
_PERIOD = 20011  # a prime, so that no two chunks of a piece are equal
_MARGIN = 64


def ops_for(dtype):
    if dtype in COMPLEXES:
        return [ReduceOp.SUM, ReduceOp.AVG, ReduceOp.PRODUCT]
    if dtype in FLOATS:
        return [op for op in ReduceOp if op < ReduceOp.BAND]
    return [op for op in ReduceOp if op not in (ReduceOp.AVG, ReduceOp.PREMUL_SUM)]


def dtype_named(name):
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


@functools.cache
def _pool(name, periods):
    random, dtype = np.random.default_rng(0), dtype_named(name)
    if name == "bool":
        period = random.random(_PERIOD) < 0.5
    elif name in COMPLEXES:  # whole numbers, because numpy may fuse a product's steps
        period = (random.integers(-9, 10, (_PERIOD, 2)) @ [1, 1j]).astype(dtype)
    elif name in FLOATS or dtype.kind == "f":
        period = random.standard_normal(_PERIOD).astype(dtype)
    else:
        period = np.frombuffer(random.bytes(_PERIOD * dtype.itemsize), dtype)
    pool = np.tile(period, periods)
    pool.flags.writeable = False
    return pool


def values(dtype, shape, *key):
    """Random values, the same on every rank for the same key of whole numbers."""
    count, start = int(np.prod(shape)), hash(key) % _PERIOD
    pool = _pool(dtype, 2 << (count // _PERIOD).bit_length())
    return pool[start : start + count].reshape(shape)


def reduced(op, pieces):
    """In rank order, and half precision in float32."""
    dtype = pieces[0].dtype
    working = np.float32 if dtype.name in ("float16", "bfloat16") else dtype.newbyteorder("=")
    with np.errstate(all="ignore"):
        result = functools.reduce(_FUNCTIONS[op], [piece.astype(working) for piece in pieces])
        result = np.array(result)
        if op == ReduceOp.AVG:
            result.reshape(-1).view(result.real.dtype)[:] /= len(pieces)
        return result.astype(dtype)


class Buffer:
    """An array in some layout, inside memory whose other bytes must stay as they are."""

    def __init__(self, contents, layout, empty=np.empty):
        self._shape, self._dtype, self._layout = contents.shape, contents.dtype, layout
        room = contents.nbytes * (2 if layout == "stepped" else 1)
        self._memory = empty(room + 2 * _MARGIN, np.uint8)
        self._memory[:] = 0xA5
        self.array = self._view(self._memory)
        self.array[...] = self._contents = contents

    def verify(self, expected=None):
        expected = self._contents if expected is None else expected
        if self._dtype.kind == "c" or self._dtype == np.longdouble:  # signed zeros, padding
            assert np.array_equal(self.array, expected), f"{self.array} is not {expected}"
        else:
            assert self.array.tobytes() == expected.tobytes(), f"{self.array} is not {expected}"
        self._view(self._memory, f"V{self._dtype.itemsize}")[...] = b"\xa5" * self._dtype.itemsize
        assert (self._memory == 0xA5).all(), "memory outside the array changed"

    def _view(self, memory, dtype=None):
        shift, shape = int(self._layout == "unaligned"), self._shape
        flat = memory[_MARGIN + shift : shift - _MARGIN].view(dtype or self._dtype)
        if self._layout == "stepped":
            return flat[::2].reshape(shape)
        if self._layout == "reversed":
            return flat[::-1].reshape(shape)
        if self._layout == "fortran":
            return flat.reshape(shape, order="F")
        if self._layout == "transposed" and len(shape) > 1:
            return flat.reshape(shape[1], shape[0], *shape[2:]).swapaxes(0, 1)
        return flat.reshape(shape)


@dataclass(frozen=True)
class Case:
    operation: str
    shape: tuple[int, ...]
    """Of the piece that one rank sends to another."""
    dtype: str = "float32"
    op: ReduceOp = ReduceOp.SUM
    root: int = 0
    """A group rank, taken modulo the size."""
    uneven: bool = False
    """Where the call allows it, pieces have 0, 4 or 9 times as many rows."""
    layouts: tuple[str, str] = ("plain", "plain")
    """Of inputs, and of outputs."""
    seed: int = 0
    async_op: bool = False
    wrap: Callable = lambda array: array
    empty: Callable = np.empty
    """Allocates the arrays."""

    def check(self, group=None):
        self.start(group)()

    def start(self, group=None):
        """Make the call. Returns a function that waits for it and checks every buffer."""
        run = _Run(self, group)
        work = getattr(run, self.operation)()

        def finish():
            if self.async_op:
                work.wait()
            try:
                assert self.async_op or work is None
                for buffer, expected in run.buffers:
                    buffer.verify(expected)
            except AssertionError as error:
                raise AssertionError(f"rank {run.rank} of {run.size}, {self}: {error}") from None

        return finish


class _Run:
    def __init__(self, case, group):
        self.case, self.buffers = case, []
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.ranks, self.root = range(self.size), case.root % self.size
        self.global_root = dist.get_process_group_ranks(group)[self.root]
        self.rest = {"group": group, "async_op": case.async_op}

    def piece(self, source, to=0, stretch=None):
        shape = self.case.shape
        if self.case.uneven and shape and stretch is not None:
            shape = (shape[0] * (4, 0, 9)[(stretch + self.case.seed) % 3], *shape[1:])
        return values(self.case.dtype, shape, self.case.seed, source, to)

    def input(self, contents, expected=None):
        self.buffers.append((Buffer(contents, self.case.layouts[0], self.case.empty), expected))
        return self.case.wrap(self.buffers[-1][0].array)

    def output(self, expected):
        junk = values(self.case.dtype, expected.shape, -7)
        self.buffers.append((Buffer(junk, self.case.layouts[1], self.case.empty), expected))
        return self.case.wrap(self.buffers[-1][0].array)

    def total(self, to=0, stretch=None):
        return reduced(self.case.op, [self.piece(i, to, stretch) for i in self.ranks])

    def joined(self, pieces):
        return np.concatenate([np.atleast_1d(piece) for piece in pieces], dtype=pieces[0].dtype)

    def broadcast(self):
        array = (self.input if self.rank == self.root else self.output)(self.piece(self.root))
        return dist.broadcast(array, self.global_root, **self.rest)

    def all_reduce(self):
        array = self.input(self.piece(self.rank), self.total())
        return dist.all_reduce(array, self.case.op, **self.rest)

    def reduce(self):
        array = self.input(self.piece(self.rank), self.total() if self.rank == self.root else None)
        return dist.reduce(array, self.global_root, self.case.op, **self.rest)

    def all_gather(self):
        pieces = [self.piece(i, stretch=i) for i in self.ranks]
        outputs = [self.output(piece) for piece in pieces]
        return dist.all_gather(outputs, self.input(pieces[self.rank]), **self.rest)

    def all_gather_single(self):
        output = self.output(self.joined([self.piece(i) for i in self.ranks]))
        return dist.all_gather_single(output, self.input(self.piece(self.rank)), **self.rest)

    def gather(self):
        pieces = [self.piece(i, stretch=i) for i in self.ranks]
        outputs = [self.output(piece) for piece in pieces] if self.rank == self.root else None
        return dist.gather(self.input(pieces[self.rank]), outputs, self.global_root, **self.rest)

    def scatter(self):
        pieces = [self.piece(self.root, i, stretch=i) for i in self.ranks]
        inputs = [self.input(piece) for piece in pieces] if self.rank == self.root else None
        return dist.scatter(self.output(pieces[self.rank]), inputs, self.global_root, **self.rest)

    def reduce_scatter(self):
        inputs = [self.input(self.piece(self.rank, i, stretch=i)) for i in self.ranks]
        output = self.output(self.total(self.rank, stretch=self.rank))
        return dist.reduce_scatter(output, inputs, self.case.op, **self.rest)

    def reduce_scatter_single(self):
        whole = self.input(self.joined([self.piece(self.rank, i) for i in self.ranks]))
        output = self.output(self.total(self.rank))
        return dist.reduce_scatter_single(output, whole, self.case.op, **self.rest)

    def crossing(self):
        sent = [self.piece(self.rank, i, stretch=self.rank + 2 * i) for i in self.ranks]
        return sent, [self.piece(i, self.rank, stretch=i + 2 * self.rank) for i in self.ranks]

    def all_to_all(self):
        sent, got = self.crossing()
        return dist.all_to_all([*map(self.output, got)], [*map(self.input, sent)], **self.rest)

    def all_to_all_single(self):
        sent, got = self.crossing()
        uneven = self.case.uneven and self.case.shape
        splits = [[len(piece) for piece in side] if uneven else None for side in (got, sent)]
        output, whole = self.output(self.joined(got)), self.input(self.joined(sent))
        return dist.all_to_all_single(output, whole, *splits, **self.rest)
