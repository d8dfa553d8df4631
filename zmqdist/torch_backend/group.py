"""torch's `ProcessGroup`, answered by one of ours. Roots and peers arrive as group ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed

from zmqdist.api import collectives
from zmqdist.errors import MismatchError
from zmqdist.host import folder
from zmqdist.process_group import object_exchange
from zmqdist.process_group.group import public_group
from zmqdist.process_group.member import Member
from zmqdist.process_group.options import resolve_options
from zmqdist.rendezvous.init_method import RendezvousParams, check_rank
from zmqdist.store.foreign import adapt
from zmqdist.torch_backend.work import TorchWork, as_torch_work
from zmqdist.transports.reduce_op import ReduceOp, to_reduce_op

Tensor = torch.Tensor
Tensors = list[torch.Tensor]

_Base: Any = torch.distributed.ProcessGroup  # its stubs and its real methods differ too much
_TORCH_SUM, _SUM, _LAST_OP = torch.distributed.ReduceOp.SUM, ReduceOp.SUM, max(ReduceOp)
_NO_TIMEOUT = timedelta(0)  # torch passes -1 ms when none was given


class Adapter(_Base):  # type: ignore[misc]
    def __init__(self, given: Any, pg_options: Any) -> None:
        rank, size = given.group_rank, given.group_size
        check_rank(rank, size)
        super().__init__(rank, size)
        self._name, self._description = str(given.group_id), "undefined"
        world = torch.distributed.group.WORLD
        job = world.member.job if isinstance(world, Adapter) else None
        global_ranks = tuple(given.global_ranks_in_group or range(size))
        folder.sweep()
        self.member: Member = Member(
            RendezvousParams(adapt(given.store), rank, size),
            global_ranks,
            resolve_options(pg_options, given.timeout),
            name=self._name,
            topic="init_process_group",
            job=job,
        )
        self._engine = self.member.engine

    def __repr__(self) -> str:
        return f"<zmqdist backend for {public_group(self.member)!r}>"

    def getBackendName(self) -> str:
        return "zmqdist"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def shutdown(self) -> None:
        self.member.destroy()

    def abort(self) -> None:
        self.member.close()

    def barrier(self, opts: Any = None) -> TorchWork:
        return as_torch_work(self._engine.barrier(*_async_and_timeout(opts)), [])

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        collectives.monitored_barrier(public_group(self.member), timeout)

    def broadcast(self, tensors: Tensors, opts: Any = None) -> TorchWork:
        tensor = _only(tensors)
        work = self._engine.broadcast(tensor, None, _root(opts), *_async_and_timeout(opts))
        return as_torch_work(work, [tensor])

    def allreduce(self, tensors: Tensors, opts: Any = None) -> TorchWork:
        tensor = _only(tensors)
        if tensor.is_sparse:
            return self.allreduce_coalesced([tensor], opts)
        asynchronous, timeout = _async_and_timeout(opts)
        work = self._engine.all_reduce(tensor, _op(opts), asynchronous, timeout)
        return as_torch_work(work, [tensor])

    def reduce(self, tensors: Tensors, opts: Any = None) -> TorchWork:
        tensor = _only(tensors)
        work = self._engine.reduce(tensor, _op(opts), None, _root(opts), *_async_and_timeout(opts))
        return as_torch_work(work, [tensor])

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> TorchWork:
        gathered = _only(outputs)
        return as_torch_work(
            self._engine.all_gather(gathered, _only(inputs), *_async_and_timeout(opts)), gathered
        )

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> TorchWork:
        return as_torch_work(
            self._engine.all_gather_single(output, input, *_async_and_timeout(opts)), [output]
        )

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> TorchWork:
        gathered = _only(outputs) if outputs else []
        work = self._engine.gather(
            gathered, _only(inputs), None, _root(opts), *_async_and_timeout(opts)
        )
        return as_torch_work(work, gathered)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> TorchWork:
        pieces = _only(inputs) if inputs else None
        work = self._engine.scatter(
            _only(outputs), pieces, None, _root(opts), *_async_and_timeout(opts)
        )
        return as_torch_work(work, outputs)

    def reduce_scatter(
        self, outputs: Tensors, inputs: list[Tensors], opts: Any = None
    ) -> TorchWork:
        call = self._engine.reduce_scatter
        return self._coalesced(call, zip(outputs, inputs, strict=True), outputs, opts, _op(opts))

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> TorchWork:
        work = self._engine.reduce_scatter_single(
            output, input, _op(opts), *_async_and_timeout(opts)
        )
        return as_torch_work(work, [output])

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> TorchWork:
        return as_torch_work(
            self._engine.all_to_all(outputs, inputs, *_async_and_timeout(opts)), outputs
        )

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_splits: list[int],
        input_splits: list[int],
        opts: Any = None,
    ) -> TorchWork:
        work = self._engine.all_to_all_single(
            output, input, output_splits, input_splits, *_async_and_timeout(opts)
        )
        return as_torch_work(work, [output])

    def send(self, tensors: Tensors, dst: int, tag: int) -> TorchWork:
        return as_torch_work(self._engine.isend(_only(tensors), None, dst, tag), tensors)

    def recv(self, tensors: Tensors, src: int | None, tag: int) -> TorchWork:
        return as_torch_work(self._engine.irecv(_only(tensors), None, src, tag), tensors)

    def recv_anysource(self, tensors: Tensors, tag: int) -> TorchWork:
        return self.recv(tensors, None, tag)

    # Several collectives as one piece of work

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> TorchWork:
        if not any(tensor.is_sparse for tensor in tensors):
            return self._coalesced(self._engine.all_reduce, zip(tensors), tensors, opts, _op(opts))
        if to_reduce_op(_op(opts)) is not ReduceOp.SUM:
            raise ValueError("sparse tensors can only be summed")

        def task() -> MismatchError | None:
            try:
                for tensor in tensors:
                    _sum(tensor, self.member)
            except MismatchError as error:
                return error
            return None

        return as_torch_work(
            self._engine.run_task("all_reduce", task, *_async_and_timeout(opts)), tensors
        )

    def allgather_coalesced(
        self, outputs: list[Tensors], inputs: Tensors, opts: Any = None
    ) -> TorchWork:
        """Here `outputs` has a list for each rank."""
        calls = zip(zip(*outputs, strict=True), inputs, strict=True)
        results = [tensor for each in outputs for tensor in each]
        return self._coalesced(self._engine.all_gather, calls, results, opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> TorchWork:
        calls = zip(outputs, inputs, strict=True)
        return self._coalesced(self._engine.all_gather_single, calls, outputs, opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> TorchWork:
        calls = zip(outputs, inputs, strict=True)
        return self._coalesced(self._engine.reduce_scatter_single, calls, outputs, opts, _op(opts))

    def _coalesced(
        self,
        call: Callable[..., Any],
        arrays: Iterable[Sequence[Any]],
        results: Tensors,
        opts: Any,
        *op: Any,
    ) -> TorchWork:
        rest = (*op, *_async_and_timeout(opts))
        works = [call(*each, *rest) for each in list(arrays)]
        return as_torch_work(works.pop() if works else None, results, [w for w in works if w])

    # Older names, which parts of torch still call.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single


def _only(items: Any) -> Any:
    if type(items) is not list and isinstance(items, Tensor):
        return items
    if len(items) != 1:
        raise ValueError(f"the zmqdist backend takes one tensor for each rank, not {len(items)}")
    return items[0]


def _async_and_timeout(opts: Any) -> tuple[bool, float | None]:
    """Whether the call is asynchronous, and its own timeout."""
    try:
        timeout = opts.timeout
        return opts.asyncOp, timeout.total_seconds() if timeout > _NO_TIMEOUT else None
    except AttributeError:  # no options were given
        return True, None


def _root(opts: Any) -> int:
    return int(getattr(opts, "rootRank", opts or 0))


def _op(opts: Any) -> Any:
    """Comparing with the usual operation takes a third of the time that reading it out does."""
    try:
        op = opts.reduceOp
    except AttributeError:
        return ReduceOp.SUM if opts is None else opts
    if op == _TORCH_SUM:
        return _SUM
    number = op.op.value  # torch numbers its operations as we do
    return number if number <= _LAST_OP else op.op


def _sum(tensor: Tensor, member: Member) -> None:
    """Also for sparse tensors, such as the gradients of a sparse embedding."""
    if not tensor.is_sparse:
        member.engine.all_reduce(tensor, _SUM, False)
        return
    own = tensor.detach().coalesce()
    parts = object_exchange.all_gather(member, "all_reduce(sparse)", (own.indices(), own.values()))
    indices, values = zip(*parts, strict=True)
    total = torch.sparse_coo_tensor(
        torch.cat(indices, 1), torch.cat(values), own.shape, device="cpu", check_invariants=True
    )
    with torch.no_grad():
        tensor.copy_(total.coalesce())
