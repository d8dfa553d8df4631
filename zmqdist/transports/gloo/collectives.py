"""Runs a collective's plan on several hosts: shared memory within each, and gloo between them.

Each host's first rank is its leader, and exchanges the host's data with the other leaders.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from shm.core import Engine
from shm.requests import Collective
from zmqdist.base import clock
from zmqdist.base.arrays import Array, bytes_of
from zmqdist.store.base import Store
from zmqdist.transports.gloo.connection import Connection
from zmqdist.transports.reduce_op import ReduceOp, combine, narrow, reducer_of, reduction_of, widen

_GLOO_SUMS = {np.dtype(name) for name in ("float32", "float64", "int32", "int64")}
_LEADER = 0


class HierarchicalCollectives:
    """`hosts` lists each host's group ranks, and the engine `local` joins those of this one."""

    def __init__(
        self, local: Engine[Any], everyone: Connection, hosts: list[list[int]], store: Store
    ) -> None:
        self._local, self._everyone, self._hosts = local, everyone, hosts
        self._rank, self._host = everyone.rank, self._host_of(everyone.rank)
        self._leaders: Connection | None = None
        if self._rank == hosts[self._host][_LEADER]:
            self._leaders = Connection(store, self._host, len(hosts), everyone.seconds)

    def set_timeout(self, seconds: float) -> None:
        for connection in self._connections():
            connection.set_timeout(seconds)

    @contextlib.contextmanager
    def until(self, deadline: float | None) -> Iterator[None]:
        """Inside the block, wait until this time on the monotonic clock, if it is not None."""
        try:
            for connection in self._connections():
                connection.deadline = deadline
            yield
        finally:
            for connection in self._connections():
                connection.deadline = None

    def agree(self, signature: int, balance: int, length: int = 0) -> list[int] | None:
        """Every rank's `length`, or None if their calls do not fit together. It is a barrier."""
        own = bytes_of(np.array([signature, balance, length], np.uint64))
        rows = np.stack(self._all_gather(own, [len(own)] * self._everyone.size)).view(np.uint64)
        signatures, balances, lengths = rows.T
        fit = (signatures == signatures[0]).all() and balances.sum() == 0
        return list(map(int, lengths)) if fit else None

    def all_gather_bytes(self, string: bytes, lengths: Sequence[int]) -> list[bytes]:
        return [p.tobytes() for p in self._all_gather(np.frombuffer(string, np.uint8), lengths)]

    def carry(self, call: Collective, sends: list[Array], receives: list[Array]) -> None:
        own, reduction = sends[self._rank], reduction_of(call)
        if call.operation == "broadcast":
            assert call.root is not None
            self._broadcast(own if call.root == self._rank else receives[call.root], call.root)
        elif call.operation == "all_reduce":
            assert reduction
            self._all_reduce(own, *reduction)
            receives[self._rank][:] = own  # which is a copy if it has been multiplied
        elif call.operation in ("all_gather", "all_gather_single"):
            _fill(receives, self._all_gather(own, [len(piece) for piece in receives]))
        elif reducer := reducer_of(call):
            output = receives[self._rank]
            parts = self._everyone.all_to_all(sends, [len(output)] * len(sends))
            reducer(output, parts)
        elif call.operation != "barrier":
            _fill(receives, self._everyone.all_to_all(sends, [len(piece) for piece in receives]))

    def disconnect(self) -> None:
        for connection in self._connections():
            connection.disconnect()

    def _broadcast(self, data: Array, root: int) -> None:
        home = self._host_of(root)
        if home == self._host:
            self._local.broadcast(data, None, self._hosts[home].index(root), *self._options())
        if self._leaders:
            self._leaders.broadcast_each([(data, home)])
        if home != self._host:
            self._local.broadcast(data, None, _LEADER, *self._options())

    def _all_gather(self, own: Array, lengths: Sequence[int]) -> list[Array]:
        whole = np.empty(sum(lengths), np.uint8)
        blocks = _split(whole, [sum(lengths[rank] for rank in host) for host in self._hosts])
        pieces = {
            rank: piece
            for host, block in zip(self._hosts, blocks, strict=True)
            for rank, piece in zip(host, _split(block, [lengths[r] for r in host]), strict=True)
        }
        outputs = [pieces[rank] for rank in self._hosts[self._host]] if self._leaders else None
        self._local.gather(outputs, own, None, _LEADER, *self._options())
        if self._leaders:
            self._leaders.broadcast_each([(block, host) for host, block in enumerate(blocks)])
        self._local.broadcast(whole, None, _LEADER, *self._options())
        return [pieces[rank] for rank in range(len(lengths))]

    def _all_reduce(self, data: Array, op: ReduceOp, dtype: np.dtype[Any]) -> None:
        values = widen(data, dtype)
        step = ReduceOp.SUM if op in (ReduceOp.AVG, ReduceOp.PREMUL_SUM) else op
        self._local.reduce(values, step, None, _LEADER, *self._options())
        if self._leaders and values.size:
            real = values.view(values.real.dtype)
            if step is ReduceOp.SUM and real.dtype in _GLOO_SUMS:
                self._leaders.sum(real)
            else:  # gloo lacks some dtypes, and treats NaN differently
                partials = [bytes_of(values).copy() for _ in self._hosts]
                self._leaders.broadcast_each([(p, host) for host, p in enumerate(partials)])
                bytes_of(values)[:] = combine(step, values.dtype, partials)
            if op is ReduceOp.AVG:
                real /= self._everyone.size
            if values.dtype != dtype:
                data[:] = bytes_of(narrow(values, dtype))
        self._local.broadcast(data, None, _LEADER, *self._options())

    def _options(self) -> tuple[bool, float | None]:
        """`async_op` and the timeout, for a call to the local engine."""
        deadline = self._everyone.deadline
        return False, None if deadline is None else round(
            max(deadline - clock.monotonic(), 1e-3), 3
        )

    def _connections(self) -> list[Connection]:
        return [self._everyone, self._leaders] if self._leaders else [self._everyone]

    def _host_of(self, rank: int) -> int:
        return next(index for index, host in enumerate(self._hosts) if rank in host)


def _split(data: Array, lengths: Sequence[int]) -> list[Array]:
    return np.split(data, np.cumsum(lengths)[:-1])


def _fill(outputs: list[Array], pieces: list[Array]) -> None:
    for output, piece in zip(outputs, pieces, strict=True):
        output[:] = piece
