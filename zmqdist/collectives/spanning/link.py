"""What `Link` is for one host, for a group on several. Each host's first rank is its leader."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from zmqdist.collectives.link import Link
from zmqdist.collectives.mismatch import describe_call, mismatch
from zmqdist.collectives.spanning.gloo import Gloo, GlooError
from zmqdist.collectives.spanning.plan import NOTHING, Plan, digest, plan_for
from zmqdist.collectives.spanning.post import GlooPost
from zmqdist.errors import DistBackendError, MismatchError
from zmqdist.store.base import Store
from zmqdist.store.prefix import PrefixStore
from zmqdist.tensors import Array, bytes_of
from zmqdist.transports.reduce_op import ReduceOp, combine, narrow, widen

_GLOO_SUMS = {np.dtype(name) for name in ("float32", "float64", "int32", "int64")}


class SpanningLink:
    """`hosts` lists each host's group ranks, and `local` joins those of this one."""

    def __init__(
        self, local: Link, hosts: list[list[int]], rank: int, names: tuple[int, ...], store: Store
    ) -> None:
        self.sizes, self.watch, self.exchange, self.turns = (
            local.sizes, local.watch, local.exchange, local.turns,
        )  # fmt: skip
        self.overdue = local.overdue
        self._local, self._hosts, self._rank, self._names = local, hosts, rank, names
        self._host = self._host_of(rank)
        self._leader = names[hosts[self._host][0]]
        seconds = self.watch.seconds
        self._everyone = Gloo(PrefixStore("everyone", store), rank, len(names), seconds)
        self._leaders: Gloo | None = None
        if names[rank] == self._leader:
            self._leaders = Gloo(PrefixStore("leaders", store), self._host, len(hosts), seconds)
        self.post = GlooPost(self._everyone, self.watch)

    def call(self, operation: str, *arguments: Any) -> None:
        plan = plan_for(operation, arguments, self._rank, self._names)
        with self._failing_for_good(operation):
            self._agree(operation, arguments, plan.signature, plan.balance, 0)
            call: Any = (operation, *arguments)
            match call:
                case ("barrier",):
                    pass
                case ("broadcast", array, root):
                    self._broadcast(bytes_of(array), root)
                case ("all_reduce", array, op):
                    self._all_reduce(array, op)
                case ("all_gather" | "all_gather_single", _, array):
                    pieces = self._all_gather(bytes_of(array), [r.nbytes for r in plan.receives])
                    for output, piece in zip(plan.receives, pieces, strict=True):
                        bytes_of(output)[:] = piece
                case _:
                    self._exchange(
                        plan, next((a for a in arguments if isinstance(a, ReduceOp)), None)
                    )

    def swap_bytes(self, operation: str, blob: bytes) -> list[bytes]:
        with self._failing_for_good(operation):
            lengths = self._agree(operation, (), digest(operation), 0, len(blob))
            return self._all_gather_bytes(blob, lengths)

    def drain(self, seconds: float | None) -> None:
        self._local.drain(seconds)

    def close(self) -> None:
        self._local.close()
        self._hang_up()

    def _agree(
        self, operation: str, arguments: Sequence[Any], signature: int, balance: int, length: int
    ) -> list[int]:
        """Compare the ranks' calls, which makes this a barrier too. Returns every rank's length."""
        own = bytes_of(np.array([signature, balance, length], np.uint64))
        rows = np.stack(self._all_gather(own, [len(own)] * len(self._names))).view(np.uint64)
        if (rows[:, 0] == rows[0, 0]).all() and rows[:, 1].sum() == 0:
            return list(map(int, rows[:, 2]))
        text = describe_call(operation, arguments)
        texts = self._all_gather_bytes(text, self._agree("", (), 0, 0, len(text)))
        raise mismatch(f"{operation} on {self.watch.title}", self._names, texts)

    def _broadcast(self, data: Array, root: int) -> None:
        home = self._host_of(self._names.index(root))
        if home == self._host:
            self._local.call("broadcast", data, root)
        if self._leaders:
            self._leaders.broadcast_each([(data, home)])
        if home != self._host:
            self._local.call("broadcast", data, self._leader)

    def _all_gather(self, own: Array, lengths: Sequence[int]) -> list[Array]:
        whole = np.empty(sum(lengths), np.uint8)
        blocks = _split(whole, [sum(lengths[rank] for rank in host) for host in self._hosts])
        pieces = {
            rank: piece
            for host, block in zip(self._hosts, blocks, strict=True)
            for rank, piece in zip(host, _split(block, [lengths[r] for r in host]), strict=True)
        }
        outputs = [pieces[rank] for rank in self._hosts[self._host]] if self._leaders else None
        self._local.call("gather", outputs, own, self._leader)
        if self._leaders:
            self._leaders.broadcast_each([(block, host) for host, block in enumerate(blocks)])
        self._local.call("broadcast", whole, self._leader)
        return [pieces[rank] for rank in range(len(lengths))]

    def _all_gather_bytes(self, blob: bytes, lengths: Sequence[int]) -> list[bytes]:
        return [p.tobytes() for p in self._all_gather(np.frombuffer(blob, np.uint8), lengths)]

    def _all_reduce(self, array: Array, op: ReduceOp) -> None:
        data = bytes_of(array)
        values = widen(data, array.dtype)
        step = ReduceOp.SUM if op is ReduceOp.AVG else op
        self._local.call("reduce", values, step, self._leader)
        if self._leaders and values.size:
            real = values.view(values.real.dtype)
            if step is ReduceOp.SUM and real.dtype in _GLOO_SUMS:
                self._leaders.sum(real)
            else:  # gloo lacks some dtypes, and treats NaN differently
                partials = [bytes_of(values).copy() for _ in self._hosts]
                self._leaders.broadcast_each([(p, host) for host, p in enumerate(partials)])
                bytes_of(values)[:] = combine(step, values.dtype, partials)
            if op is ReduceOp.AVG:
                real /= len(self._names)
            if values.dtype != array.dtype:
                data[:] = bytes_of(narrow(values, array.dtype))
        self._local.call("broadcast", data, self._leader)

    def _exchange(self, plan: Plan, op: ReduceOp | None) -> None:
        sends, own = [bytes_of(piece) for piece in plan.sends], plan.receives[self._rank]
        sizes = [(piece if op is None else own).nbytes for piece in plan.receives]
        pieces = self._everyone.all_to_all(sends, sizes)
        if op is None:
            for output, piece in zip(plan.receives, pieces, strict=True):
                bytes_of(output)[:] = piece
        elif own is not NOTHING:
            bytes_of(own)[:] = combine(op, own.dtype, pieces)

    @contextlib.contextmanager
    def _failing_for_good(self, operation: str) -> Iterator[None]:
        watch = self.watch
        watch.raise_if_failed()
        try:
            try:
                yield
            except GlooError as error:
                watch.blame(operation, watch.gone(range(len(watch.names))))
                watch.failure = DistBackendError(
                    f"{operation} on {watch.title} failed between hosts, in gloo: {error}"
                )
                watch.raise_if_failed()
        except MismatchError:
            raise
        except BaseException:
            self.exchange.leave()
            self._hang_up()
            raise

    def _hang_up(self) -> None:
        self._everyone.close()
        if self._leaders:
            self._leaders.close()

    def _host_of(self, rank: int) -> int:
        return next(index for index, host in enumerate(self._hosts) if rank in host)


def _split(data: Array, lengths: Sequence[int]) -> list[Array]:
    return np.split(data, np.cumsum(lengths)[:-1])
