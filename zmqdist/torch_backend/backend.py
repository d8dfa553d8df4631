"""torch's `Backend`, answered by one of our groups. Roots and peers arrive as group ranks."""

from __future__ import annotations

import functools
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed

from zmqdist.api.groups import default
from zmqdist.base.arrays import as_array
from zmqdist.base.units import Timeout, to_seconds
from zmqdist.errors import DistTimeoutError, RanksError
from zmqdist.private.torch import c10d_class
from zmqdist.process_group.member import Member
from zmqdist.process_group.work import Work
from zmqdist.torch_backend import reductions
from zmqdist.torch_backend.buffers import Buffers
from zmqdist.torch_backend.work import DONE, BucketWork, TorchWork
from zmqdist.transports.reduce_op import ReduceOp

Tensor = torch.Tensor
Tensors = list[torch.Tensor]

_TorchBackend: Any = c10d_class("Backend")
IS_NATIVE = not isinstance(_TorchBackend.__init__, types.WrapperDescriptorType)
"""Whether torch's C++ can call a Python backend. Its class has a constructor from torch 2.14."""
_Base: Any = _TorchBackend if IS_NATIVE else object

_SUM, _AVG = ReduceOp.SUM, ReduceOp.AVG
_OPS = {hash(getattr(torch.distributed.ReduceOp, op.name)): op for op in ReduceOp}
"""Our operations by the hash of torch's, which is its number, and is the quickest to read."""
del _OPS[hash(torch.distributed.ReduceOp.PREMUL_SUM)]  # the engine reads the factor from torch's
_NO_TIMEOUT = timedelta(0)  # torch passes -1 ms when none was given


@dataclass(frozen=True)
class CallOptions:
    """The fields that the backend reads from torch's classes of options, with torch's defaults."""

    reduceOp: Any = torch.distributed.ReduceOp.SUM
    rootRank: int = 0
    asyncOp: bool = True
    timeout: timedelta = _NO_TIMEOUT


_DEFAULTS = CallOptions()


class Backend(_Base):  # type: ignore[misc]
    # torch reads each of these from the subclass, and recurses without end if one is missing.
    supports_coalescing = supports_reconfigure = supports_shrinking = False
    supports_splitting = supports_time_estimate = supports_window = False

    def __init__(self, member: Member) -> None:
        if IS_NATIVE:
            super().__init__(member.rank, member.size)
        self.member, self._engine = member, member.engine
        self._buffers = Buffers(member)
        self._latest = threading.local()
        self._coalesced: list[TorchWork] | None = None

    def getBackendName(self) -> str:
        return "zmqdist"

    name = getBackendName

    @property
    def options(self) -> Any:
        seconds = self.member.communicator.detector.seconds
        return _TorchBackend.Options("zmqdist", timedelta(seconds=min(seconds, 1e9)))

    def set_timeout(self, timeout: Timeout) -> None:
        self.member.communicator.set_timeout(to_seconds(timeout))

    def _get_sequence_number_for_group(self) -> int:
        return self._engine.collectives_started + self._engine.messages_started

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from zero, so there is no number to agree on."""

    def shutdown(self) -> None:
        self._withdraw()
        self.member.destroy()

    def abort(self) -> None:
        self._withdraw()
        self.member.abort()

    def supports_tensor_alloc(self, device: object) -> bool:
        return True

    def allocate_tensor(self, size: int, *, dtype: torch.dtype, device: object) -> Tensor:
        return self._buffers.allocate(size, dtype)

    def _withdraw(self) -> None:
        self._buffers.close()
        if default.torchs is self.member:
            default.set_torchs(None)

    # Collectives

    def barrier(self, opts: Any = _DEFAULTS) -> TorchWork:
        try:
            return self._work(self._engine.barrier(*_async_and_timeout(opts)), [])
        except DistTimeoutError as error:
            # Programs written for gloo recognize this error by the word "timeout".
            advice = "To wait longer, give a timeout to the barrier or to its group."
            raise DistTimeoutError(f"{error}. {advice}", error.ranks) from None

    def monitored_barrier(self, opts: Any = _DEFAULTS, wait_all_ranks: bool = False) -> None:
        """Our barrier always names every missing rank."""
        try:
            self._engine.barrier(False, _async_and_timeout(opts)[1])
        except RanksError as error:
            if not error.ranks:
                raise
            # Programs written for gloo read the missing ranks from a message that starts like this.
            who = f"Rank{'s' * (len(error.ranks) > 1)} {', '.join(map(str, error.ranks))}"
            message = f"{who} failed to pass monitoredBarrier: {error}"
            raise type(error)(message, error.ranks) from None

    def broadcast(self, tensors: Tensors, opts: Any = _DEFAULTS) -> TorchWork:
        tensor = _only(tensors)
        work = self._engine.broadcast(tensor, None, opts.rootRank, *_async_and_timeout(opts))
        return self._work(work, [tensor])

    def allreduce(self, tensors: Tensors, opts: Any = _DEFAULTS) -> TorchWork:
        # This is the commonest call, so its usual case does without the helpers below.
        op = _OPS.get(hash(opts.reduceOp), _AVG)
        tensor = tensors[0] if type(tensors) is list and len(tensors) == 1 else _only(tensors)
        if op is not _AVG and opts.timeout <= _NO_TIMEOUT:
            try:
                if (work := self._engine.all_reduce(tensor, op, opts.asyncOp)) is None:
                    return DONE
                is_bucket = tensor.numel() >= self._buffers.fewest and self._buffers.adopt(tensor)
                return self._joined([work], [tensor], BucketWork if is_bucket else TorchWork)
            except TypeError:
                if not getattr(tensor, "is_sparse", False):
                    raise
        return self._work(self._all_reduce(opts, tensor), [tensor])

    def reduce(self, tensors: Tensors, opts: Any = _DEFAULTS) -> TorchWork:
        tensor, root = _only(tensors), opts.rootRank

        def start(tensor: Tensor, op: ReduceOp, *how: Any) -> Work | None:
            return self._engine.reduce(tensor, op, None, root, *how)

        work = self._reduce("reduce", start, opts, tensor, gets_result=root == self.member.rank)
        return self._work(work, [tensor])

    def allgather(
        self, outputs: list[Tensors], inputs: Tensors, opts: Any = _DEFAULTS
    ) -> TorchWork:
        gathered = _only(outputs)
        work = self._engine.all_gather(gathered, _only(inputs), *_async_and_timeout(opts))
        return self._work(work, gathered)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = _DEFAULTS) -> TorchWork:
        work = self._engine.all_gather_single(output, input, *_async_and_timeout(opts))
        return self._work(work, [output])

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = _DEFAULTS) -> TorchWork:
        gathered = _only(outputs) if outputs else []
        work = self._engine.gather(
            gathered, _only(inputs), None, opts.rootRank, *_async_and_timeout(opts)
        )
        return self._work(work, gathered)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = _DEFAULTS) -> TorchWork:
        pieces = _only(inputs) if inputs else None
        work = self._engine.scatter(
            _only(outputs), pieces, None, opts.rootRank, *_async_and_timeout(opts)
        )
        return self._work(work, outputs)

    def reduce_scatter(
        self, outputs: Tensors, inputs: list[Tensors], opts: Any = _DEFAULTS
    ) -> TorchWork:
        start = functools.partial(self._reduce, "reduce_scatter", self._engine.reduce_scatter, opts)
        return self._each(start, zip(outputs, inputs, strict=True), outputs)

    def reduce_scatter_single(
        self, output: Tensor, input: Tensor, opts: Any = _DEFAULTS
    ) -> TorchWork:
        return self._work(self._reduce_scatter_single(opts, output, input), [output])

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = _DEFAULTS) -> TorchWork:
        work = self._engine.all_to_all(outputs, inputs, *_async_and_timeout(opts))
        return self._work(work, outputs)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_splits: list[int],
        input_splits: list[int],
        opts: Any = _DEFAULTS,
    ) -> TorchWork:
        work = self._engine.all_to_all_single(
            output, input, output_splits, input_splits, *_async_and_timeout(opts)
        )
        return self._work(work, [output])

    # Messages

    def send(self, tensors: Tensors, dst: int, tag: int) -> TorchWork:
        return self._work(self._engine.isend(_only(tensors), None, dst, tag), tensors)

    def recv(self, tensors: Tensors, src: int | None, tag: int) -> TorchWork:
        return self._work(self._engine.irecv(_only(tensors), None, src, tag), tensors)

    def recv_anysource(self, tensors: Tensors, tag: int) -> TorchWork:
        return self.recv(tensors, None, tag)

    # Several calls as one piece of work

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = _DEFAULTS) -> TorchWork:
        return self._each(functools.partial(self._all_reduce, opts), zip(tensors), tensors)

    def allgather_coalesced(
        self, outputs: list[Tensors], inputs: Tensors, opts: Any = _DEFAULTS
    ) -> TorchWork:
        """Here `outputs` has a list for each rank."""
        how = _async_and_timeout(opts)
        calls = [(*pair, *how) for pair in zip(zip(*outputs, strict=True), inputs, strict=True)]
        return self._each(self._engine.all_gather, calls, [t for each in outputs for t in each])

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = _DEFAULTS
    ) -> TorchWork:
        how = _async_and_timeout(opts)
        calls = [(*pair, *how) for pair in zip(outputs, inputs, strict=True)]
        return self._each(self._engine.all_gather_single, calls, outputs)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = _DEFAULTS
    ) -> TorchWork:
        start = functools.partial(self._reduce_scatter_single, opts)
        return self._each(start, zip(outputs, inputs, strict=True), outputs)

    def start_coalescing(self) -> None:
        """Calls start at once, as always. `end_coalescing` returns one work for all of them."""
        self._coalesced = []

    def end_coalescing(self) -> TorchWork:
        if self._coalesced is None:
            raise RuntimeError("the group is not coalescing; call _start_coalescing first")
        parts, self._coalesced = self._coalesced, None
        works = [work for part in parts for work in part.works]
        return self._joined(works, [tensor for part in parts for tensor in part.tensors])

    def _each(
        self, start: Callable[..., Work | None], calls: Iterable[Sequence[Any]], results: Tensors
    ) -> TorchWork:
        works = [start(*arguments) for arguments in list(calls)]
        return self._joined([work for work in works if work], results)

    # Reductions

    def _all_reduce(self, opts: Any, tensor: Tensor) -> Work | None:
        if not tensor.is_sparse:
            return self._reduce("all_reduce", self._engine.all_reduce, opts, tensor)
        if _op(opts) is not _SUM:
            raise ValueError("sparse tensors can only be summed")
        return self._task("all_reduce", opts, reductions.sum_sparse, tensor)

    def _reduce_scatter_single(self, opts: Any, output: Tensor, input: Tensor) -> Work | None:
        start = self._engine.reduce_scatter_single
        return self._reduce("reduce_scatter_single", start, opts, output, input)

    def _reduce(
        self,
        operation: str,
        start: Callable[..., Work | None],
        opts: Any,
        output: Tensor,
        *input: Any,
        gets_result: bool = True,
    ) -> Work | None:
        op = _op(opts)
        if op is not _AVG or not reductions.is_integer(output):
            return start(output, *input, op, *_async_and_timeout(opts))
        as_array(output, f"{operation}: the tensor", writable=gets_result)  # refuse it at the call
        add_up = functools.partial(start, output, *input, _SUM, False)
        result = output if gets_result else None
        return self._task(operation, opts, reductions.average_integers, operation, add_up, result)

    def _task(
        self, operation: str, opts: Any, function: Callable[..., object], *arguments: Any
    ) -> Work | None:
        task = functools.partial(function, self.member, *arguments)
        work: Work | None = self._engine.run_task(operation, task, *_async_and_timeout(opts))
        return work

    # Work

    def take_latest_work(self) -> TorchWork | None:
        """The work of this thread's last asynchronous call, if it is alive and not yet taken."""
        reference = vars(self._latest).pop("work", None)
        return reference() if reference else None

    def _work(self, work: Work | None, results: Tensors) -> TorchWork:
        return DONE if work is None else self._joined([work], results)

    def _joined(
        self, works: list[Work], results: Tensors, kind: type[TorchWork] = TorchWork
    ) -> TorchWork:
        joined = kind(works, results)
        self._latest.work = weakref.ref(joined)
        if self._coalesced is not None:
            self._coalesced.append(joined)
        return joined


def _only(items: Any) -> Any:
    if type(items) is not list and isinstance(items, Tensor):
        return items
    if len(items) != 1:
        raise ValueError(f"the zmqdist backend takes one tensor for each rank, not {len(items)}")
    return items[0]


def _async_and_timeout(opts: Any) -> tuple[bool, float | None]:
    """Whether the call is asynchronous, and its own timeout."""
    timeout = opts.timeout
    return opts.asyncOp, timeout.total_seconds() if timeout > _NO_TIMEOUT else None


def _op(opts: Any) -> Any:
    """Our operation, or else torch's, which the engine looks up by its name."""
    op = opts.reduceOp
    return _OPS.get(hash(op), op)
