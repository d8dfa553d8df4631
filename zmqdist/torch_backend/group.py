"""The `ProcessGroup` that programs get. It passes each call to the backend.

torch's own class will not do. In torch 2.13 it cannot hold a Python backend. In torch 2.14 it hides
the backend's work in a wrapper that has only `wait` and `get_future`, so `is_completed` is never
true, and `recv` from any rank fails.
"""

from __future__ import annotations

import contextlib
import copy
import operator
import os
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed

from zmqdist.api.groups import default
from zmqdist.base.tracers import active_tracer, untraceable
from zmqdist.base.units import Timeout
from zmqdist.host import folder
from zmqdist.private import torch as private
from zmqdist.private.torch import is_dispatcher_watched, older_name
from zmqdist.process_group.bootstrap import JobContext
from zmqdist.process_group.group import public_group
from zmqdist.process_group.member import Member
from zmqdist.process_group.options import Options, resolve_options
from zmqdist.rendezvous.init_method import RendezvousParams, check_rank
from zmqdist.store.foreign import adapt
from zmqdist.torch_backend.backend import IS_NATIVE, Backend
from zmqdist.torch_backend.dispatch_mode import BackendMode, is_ordinary
from zmqdist.torch_backend.work import TorchWork

_c10d: Any = torch.distributed  # its stubs and its real methods differ too much
_Base: Any = _c10d.ProcessGroup
_AllgatherOptions = private.c10d_class("AllgatherOptions")


def create(given: Any, pg_options: Any) -> Group | Backend:
    """Form the group that torch describes in `given`."""
    rank, size, name = given.group_rank, given.group_size, str(given.group_id)
    check_rank(rank, size)
    world = torch.distributed.group.WORLD
    job = world.backend.member.job if isinstance(world, Group) else None
    global_ranks = tuple(given.global_ranks_in_group or range(size))
    options = resolve_options(pg_options, given.timeout)
    backend = _form(given.store, rank, global_ranks, options, name, job)
    if world is None:
        default.set_torchs(backend.member)
    if IS_NATIVE and given.process_group.name() != "custom":
        return backend  # another device has another backend, so torch's own group must hold both
    return Group(backend, given.store.underlying_store)


def _form(
    store: Any,
    rank: int,
    global_ranks: tuple[int, ...],
    options: Options,
    name: str,
    job: JobContext | None,
) -> Backend:
    folder.sweep()
    params = RendezvousParams(adapt(store), rank, len(global_ranks))
    topic, key = "init_process_group", f"torch {name}"
    return Backend(Member(params, global_ranks, options, name=name, topic=topic, job=job, key=key))


def _operation(name: str, last_type: type | None) -> Callable[..., Any]:
    """The group's method for the backend's method `name`.

    It calls torch's own method, which reads every form of the arguments and enters the dispatcher.
    That takes several times as long as a small collective. So a call goes straight to the backend
    if nothing watches the dispatcher, and if it has the backend's own form: its last argument is a
    `last_type`, or it leaves the options out. Only `allgather` has another form that is as short.
    """
    inherited, direct = getattr(_Base, name), getattr(Backend, name)
    complete = -1 if last_type is None else direct.__code__.co_argcount - 1
    without_options = -1 if name == "allgather" else complete - 1

    def method(self: Group, *args: Any, **kwargs: Any) -> Any:
        count = len(args)
        if kwargs and count == without_options and type(kwargs.get("opts")) is last_type:
            args, count = (*args, kwargs.pop("opts")), complete
        if (
            (count == complete and type(args[-1]) is last_type) or count == without_options
        ) and not (kwargs or self._is_hooked or is_dispatcher_watched()):
            try:
                if count == 2:  # Python makes a call without a star more quickly
                    return direct(self.backend, args[0], args[1])
                return direct(self.backend, *args)
            except (TypeError, ValueError):  # nothing has been sent
                if is_ordinary(args):
                    raise
        if tracer := active_tracer():
            _refuse_unless_recorded(tracer, name, kwargs.get("opts", args[-1] if args else None))
        self.backend.take_latest_work()
        route = contextlib.nullcontext() if IS_NATIVE else BackendMode(self.backend)
        with route:  # the name keeps the mode, and so its work, alive until the work is taken
            work = inherited(self, *args, **kwargs)
        return self.backend.take_latest_work() or work

    method.__doc__ = inherited.__doc__
    return private.as_override(method, name)


def _refuse_unless_recorded(tracer: str, name: str, options: object) -> None:
    """Only `make_fx` records a call, and it never records the wait for an asynchronous one.

    In torch 2.13 the backend takes a call on real tensors before `make_fx` has seen it. One on fake
    tensors is recorded, and torch raises when that graph runs.
    """
    if tracer != "make_fx":
        raise untraceable(tracer, name, "use torch.compile, or make the call outside the trace")
    is_recorded = not getattr(options, "asyncOp", True) if IS_NATIVE else private.is_faking()
    if not is_recorded:
        raise untraceable(tracer, name, "use torch.compile, or torch's functional collectives")


class Group(_Base):  # type: ignore[misc]
    """`reported_name` is the backend's name for Python code. C++ is always told "zmqdist", because
    DistributedDataParallel takes a backend named "gloo" for an object of gloo's C++ class."""

    def __init__(self, backend: Backend, store: Any) -> None:
        super().__init__(backend.member.rank, backend.member.size)
        self.backend, self._store, self.reported_name = backend, store, "zmqdist"
        self._name, self._description, self._splits = backend.member.name, "undefined", 0
        # From torch 2.14 a group has hooks, which run in the dispatcher. This check is one of them.
        self._is_hooked = IS_NATIVE and os.environ.get("TORCH_DIST_NAN_CHECK") == "1"
        private.register_cpu_backend(self, backend if IS_NATIVE else None)

    def __repr__(self) -> str:
        return f"<zmqdist backend for {public_group(self.backend.member)!r}>"

    barrier = _operation("barrier", _c10d.BarrierOptions)
    monitored_barrier = _operation("monitored_barrier", None)
    broadcast = _operation("broadcast", _c10d.BroadcastOptions)
    allreduce = _operation("allreduce", _c10d.AllreduceOptions)
    allreduce_coalesced = _operation("allreduce_coalesced", _c10d.AllreduceCoalescedOptions)
    reduce = _operation("reduce", _c10d.ReduceOptions)
    allgather = _operation("allgather", _AllgatherOptions)
    allgather_coalesced = _operation("allgather_coalesced", _AllgatherOptions)
    all_gather_single = _operation("all_gather_single", _AllgatherOptions)
    all_gather_single_coalesced = _operation("all_gather_single_coalesced", _AllgatherOptions)
    gather = _operation("gather", _c10d.GatherOptions)
    scatter = _operation("scatter", _c10d.ScatterOptions)
    reduce_scatter = _operation("reduce_scatter", _c10d.ReduceScatterOptions)
    reduce_scatter_single = _operation("reduce_scatter_single", _c10d.ReduceScatterOptions)
    reduce_scatter_single_coalesced = _operation(
        "reduce_scatter_single_coalesced", _c10d.ReduceScatterOptions
    )
    alltoall = _operation("alltoall", _c10d.AllToAllOptions)
    all_to_all_single = _operation("all_to_all_single", _c10d.AllToAllOptions)
    send = _operation("send", int)
    recv = _operation("recv", int)
    recv_anysource = _operation("recv_anysource", int)

    _allgather_base = older_name(all_gather_single)
    allgather_into_tensor_coalesced = older_name(all_gather_single_coalesced)
    _reduce_scatter_base = older_name(reduce_scatter_single)
    reduce_scatter_tensor_coalesced = older_name(reduce_scatter_single_coalesced)
    alltoall_base = older_name(all_to_all_single)

    if IS_NATIVE:

        def register_pre_hook(self, hook_id: int, hook: Callable[[Any], None]) -> None:
            super().register_pre_hook(hook_id, hook)
            self._is_hooked = True

        def register_post_hook(self, hook_id: int, hook: Callable[[Any], None]) -> None:
            super().register_post_hook(hook_id, hook)
            self._is_hooked = True

    # Names

    def name(self) -> str:
        return self.reported_name

    _get_backend_name = name

    def getBackendName(self) -> str:
        return self.backend.getBackendName()

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    # What torch's own group would ask its backend

    def _get_backend(self, device: torch.device | str) -> Backend:
        if torch.device(device).type != "cpu":
            raise RuntimeError(f"zmqdist is CPU only, so the group has no backend for {device}")
        return self.backend

    def get_group_store(self) -> Any:
        return self._store

    def set_timeout(self, timeout: Timeout) -> None:
        self.backend.set_timeout(timeout)

    def _get_sequence_number_for_group(self) -> int:
        return self.backend._get_sequence_number_for_group()

    def _set_sequence_number_for_group(self) -> None:
        self.backend._set_sequence_number_for_group()

    def _start_coalescing(self, device_type: torch.device) -> None:
        self._get_backend(device_type).start_coalescing()

    def _end_coalescing(self, device_type: torch.device) -> TorchWork:
        return self._get_backend(device_type).end_coalescing()

    def _has_hooks(self) -> bool:
        return False

    def shutdown(self) -> None:
        self.backend.shutdown()

    def abort(self) -> None:
        self.backend.abort()

    # New groups

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: Timeout | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Sequence[torch.device] | None = None,
    ) -> Group | None:
        """Form a group of some of this one's ranks. Any other rank gets None."""
        parent, ranks = self.backend.member, list(map(operator.index, ranks))
        if not ranks or len(set(ranks) & set(range(parent.size))) != len(ranks):
            raise ValueError(
                f"split_group needs different ranks from 0 to {parent.size - 1}, not {ranks}"
            )
        for device in device_types or ():
            self._get_backend(device)
        if not IS_NATIVE:
            ranks.sort()  # as torch 2.13 does for its own groups
        description = group_desc or f"{self._description}:split:{self._splits}"
        self._splits += 1
        if parent.rank not in ranks:
            return None
        if opts is None:
            opts = copy.copy(parent.options)
            opts._timeout = parent.communicator.detector.seconds
        name = group_name or f"{self._name}:split:{ranks}"
        store = _c10d.PrefixStore(f"{name}/", self._store)
        global_ranks = tuple(parent.global_ranks[rank] for rank in ranks)
        options = resolve_options(opts, timeout)
        backend = _form(store, ranks.index(parent.rank), global_ranks, options, name, parent.job)
        group = Group(backend, store)
        group.reported_name, group._description = self.reported_name, description
        return group

    def merge_remote_group(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("the zmqdist backend cannot merge groups; use new_group")
