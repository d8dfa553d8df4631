"""torch's `ProcessGroup`, answered by one of ours. Roots and peers arrive as group ranks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed

from zmqdist.collectives import objects, operations, p2p
from zmqdist.collectives.call import start
from zmqdist.collectives.group import ProcessGroup
from zmqdist.collectives.options import settle
from zmqdist.host import folder
from zmqdist.store.foreign import adapt
from zmqdist.store.rendezvous import Place
from zmqdist.torch_backend.work import TorchWork
from zmqdist.transports.reduce_op import ReduceOp

Tensor = torch.Tensor
Tensors = list[torch.Tensor]

_Base: Any = torch.distributed.ProcessGroup  # its stubs and its real methods differ too much


class Adapter(_Base):  # type: ignore[misc]
    def __init__(self, given: Any, pg_options: Any) -> None:
        rank, size = given.group_rank, given.group_size
        super().__init__(rank, size)
        self._name, self._description = str(given.group_id), "undefined"
        world = torch.distributed.group.WORLD
        family = world.ours._family if isinstance(world, Adapter) else None
        names = tuple(given.global_ranks_in_group or range(size))
        folder.sweep()
        self.ours: ProcessGroup = ProcessGroup._formed(
            Place(adapt(given.store), rank, size),
            names,
            self._name,
            "init_process_group",
            settle(pg_options, given.timeout),
            family,
            "zmqdist",
        )

    def __repr__(self) -> str:
        return f"<zmqdist backend for {self.ours!r}>"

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
        self.ours._destroy()

    def abort(self) -> None:
        self.ours._closer()

    def barrier(self, opts: Any = None) -> TorchWork:
        return self._run("barrier", opts, [], lambda: operations.barrier(self.ours))

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        operations.monitored_barrier(self.ours, timeout)

    def broadcast(self, tensors: Tensors, opts: Any = None) -> TorchWork:
        tensor, root = _only(tensors), _root(opts)
        return self._call(operations.broadcast, opts, [tensor], (tensor,), group_src=root)

    def allreduce(self, tensors: Tensors, opts: Any = None) -> TorchWork:
        return self.allreduce_coalesced([_only(tensors)], opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> TorchWork:
        return self._call(_all_reduce, opts, tensors, *zip(tensors), op=_op(opts))

    def reduce(self, tensors: Tensors, opts: Any = None) -> TorchWork:
        tensor, root = _only(tensors), _root(opts)
        return self._call(
            operations.reduce, opts, [tensor], (tensor,), op=_op(opts), group_dst=root
        )

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> TorchWork:
        return self._call(operations.all_gather, opts, _only(outputs), (outputs[0], _only(inputs)))

    def allgather_coalesced(
        self, outputs: list[Tensors], inputs: Tensors, opts: Any = None
    ) -> TorchWork:
        """Here `outputs` has a list for each rank."""
        calls = zip(map(list, zip(*outputs, strict=True)), inputs, strict=True)
        return self._call(
            operations.all_gather, opts, [t for each in outputs for t in each], *calls
        )

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> TorchWork:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> TorchWork:
        return self._call(
            operations.all_gather_single, opts, outputs, *zip(outputs, inputs, strict=True)
        )

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> TorchWork:
        gathered = _only(outputs) if outputs else []
        arguments = _only(inputs), gathered
        return self._call(operations.gather, opts, gathered, arguments, group_dst=_root(opts))

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> TorchWork:
        arguments = _only(outputs), _only(inputs) if inputs else None
        return self._call(operations.scatter, opts, outputs, arguments, group_src=_root(opts))

    def reduce_scatter(
        self, outputs: Tensors, inputs: list[Tensors], opts: Any = None
    ) -> TorchWork:
        calls = zip(outputs, inputs, strict=True)
        return self._call(operations.reduce_scatter, opts, outputs, *calls, op=_op(opts))

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> TorchWork:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> TorchWork:
        calls = zip(outputs, inputs, strict=True)
        return self._call(operations.reduce_scatter_single, opts, outputs, *calls, op=_op(opts))

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> TorchWork:
        return self._call(operations.all_to_all, opts, outputs, (outputs, inputs))

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_splits: list[int],
        input_splits: list[int],
        opts: Any = None,
    ) -> TorchWork:
        arguments = output, input, output_splits, input_splits
        return self._call(operations.all_to_all_single, opts, [output], arguments)

    def send(self, tensors: Tensors, dst: int, tag: int) -> TorchWork:
        return TorchWork(p2p.isend(_only(tensors), None, self.ours, tag, dst), tensors)

    def recv(self, tensors: Tensors, src: int | None, tag: int) -> TorchWork:
        return TorchWork(p2p.irecv(_only(tensors), None, self.ours, tag, src), tensors)

    def recv_anysource(self, tensors: Tensors, tag: int) -> TorchWork:
        return self.recv(tensors, None, tag)

    # Older names, which parts of torch still call.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _call(
        self,
        function: Callable[..., object],
        opts: Any,
        results: Tensors,
        *calls: Sequence[Any],
        **settings: Any,
    ) -> TorchWork:
        """One piece of work that calls `function` with each tuple of arguments."""

        def task() -> None:
            for arguments in calls:
                function(*arguments, group=self.ours, **settings)

        return self._run(function.__name__.lstrip("_"), opts, results, task)

    def _run(
        self, operation: str, opts: Any, results: Tensors, task: Callable[[], object]
    ) -> TorchWork:
        seconds = opts.timeout.total_seconds() if hasattr(opts, "timeout") else -1  # -1 ms if unset

        def timed() -> list[Any]:
            with self.ours._link.watch.patience(seconds if seconds > 0 else None):
                task()
            return results

        return TorchWork(
            start(self.ours, operation, timed, getattr(opts, "asyncOp", True)), results
        )


def _only(items: Any) -> Any:
    if isinstance(items, Tensor):
        return items
    if len(items) != 1:
        raise ValueError(f"the zmqdist backend takes one tensor for each rank, not {len(items)}")
    return items[0]


def _root(opts: Any) -> int:
    return int(getattr(opts, "rootRank", opts or 0))


def _op(opts: Any) -> Any:
    return ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)


def _all_reduce(tensor: Tensor, group: ProcessGroup, op: Any) -> None:
    """Also sums sparse tensors, such as the gradients of a sparse embedding."""
    if not tensor.is_sparse:
        operations.all_reduce(tensor, op, group)
        return
    if getattr(op, "op", op).name != "SUM":
        raise ValueError("sparse tensors can only be summed")
    own = tensor.detach().coalesce()
    indices, values = zip(
        *objects.all_gather_values((own.indices(), own.values()), group), strict=True
    )
    total = torch.sparse_coo_tensor(
        torch.cat(indices, 1), torch.cat(values), own.shape, check_invariants=True
    )
    with torch.no_grad():
        tensor.copy_(total.coalesce())
