"""The private parts of torch 2.13 and 2.14. Importing this module imports torch."""

from __future__ import annotations

import inspect
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._C import _is_tracing, _len_torch_dispatch_stack
from torch.autograd import profiler
from torch.utils import _python_dispatch

_C: Any = torch._C  # its stubs and its real contents differ too much
_engine: Any = torch.autograd.Variable._execution_engine

# The dispatcher, which has no public way to ask about its modes or to order them


def is_dispatcher_watched() -> bool:
    """Whether a profiler, a dispatch mode or a tracer would miss a call that went around it."""
    return (
        profiler._is_profiler_enabled
        or _len_torch_dispatch_stack() > 0
        or _python_dispatch._is_in_torch_dispatch_mode  # that count omits pre-dispatch modes
        or _is_tracing()
    )


def dispatches_in_python(tensor: torch.Tensor) -> bool:
    return bool(_C._dispatch_keys(tensor).has(_C.DispatchKey.Python))


def is_faking() -> bool:
    """A `FakeTensorMode` always comes last, so it has not seen the call yet."""
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


schema_of: Callable[[Any], Any] = operator.attrgetter("_schema")
"""An operator's `name`, `arguments` and `returns`."""


class BottomMode(_python_dispatch.TorchDispatchMode):  # type: ignore[no-untyped-call]
    """A dispatch mode that goes below the active ones, and so sees each call after them."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch imports its compiler at the first call, which takes seconds."""
        return False

    def __enter__(self) -> BottomMode:
        others = [_C._pop_torch_dispatch_stack(None) for _ in range(_len_torch_dispatch_stack())]
        for mode in (self, *reversed(others)):
            _C._push_on_torch_dispatch_stack(mode)
        return self

    def __exit__(self, *error: object) -> None:
        others = []
        while (mode := _C._pop_torch_dispatch_stack(None)) is not self:
            others.append(mode)
        for mode in reversed(others):
            _C._push_on_torch_dispatch_stack(mode)


# Process groups


def c10d_class(name: str) -> Any:
    """One that `torch.distributed` does not export, although a backend needs it."""
    return getattr(_C._distributed_c10d, name)


def register_cpu_backend(group: Any, backend: object) -> None:
    """torch does this for its own groups, and looks for a group's device in the result."""
    group._register_backend(torch.device("cpu"), group.BackendType.CUSTOM, backend)
    group._set_default_backend(group.BackendType.CUSTOM)


def as_override(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Fit a function to be a group's method `name`, which may call torch's own.

    That one calls the subclass's again, unless the calling function has the same name. And where
    `torch.compile` leaves its graph to make a call, it would try to compile the method too.
    `torch.compiler.disable` would prevent that, but imports the compiler and slows every call.
    """
    method.__code__, method.__name__ = method.__code__.replace(co_name=name), name
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(method.__code__, frames._FrameExecStrategy(skip, skip))
    return method


def older_name(method: Callable[..., Any]) -> property:
    """An alias. It hides while `method` calls torch's own, which would otherwise call the alias."""

    def get(group: object) -> Any:
        if sys._getframe(1).f_code is method.__code__:
            raise AttributeError
        return method.__get__(group)

    return property(get)


def wrap_group_maker(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Wrap the function that makes every group, which is the only way to replace a built-in
    backend. Raises `AttributeError` at once if that, or `report_backend`, would not work."""
    c10d: Any = torch.distributed.distributed_c10d
    _ = c10d._world.pg_map, c10d._world.pg_backend_config, c10d.BackendConfig.get_device_backend_map
    if "backend" not in inspect.signature(c10d._new_process_group_helper).parameters:
        raise AttributeError("its _new_process_group_helper has no argument named 'backend'")
    c10d._new_process_group_helper = wrap(c10d._new_process_group_helper)


def report_backend(group: Any, store: Any, backend: str) -> None:
    """Have `get_backend` and `get_backend_config` answer as if the group had this backend."""
    c10d: Any = torch.distributed.distributed_c10d
    c10d._world.pg_map[group] = (backend, store)
    c10d._world.pg_backend_config[group] = str(c10d.BackendConfig(backend))


# Futures and storages


def is_called_from_cpp(method: str) -> bool:
    """Whether torch's C++ may have called `method`, which is the one that asks.

    C++ has no frames, so the sign is that the nearest Python code does not mention the method.
    """
    caller = sys._getframe(1).f_back
    return not (caller and method in caller.f_code.co_names)


def tensor_list_future(tensors: list[torch.Tensor]) -> Any:
    """A complete future that holds a C++ list. One from `torch.futures` holds a Python object."""
    return _C.fork(lambda: tensors)  # the public name for it warns that it is deprecated


def check_when_read(future: Any, check: Callable[[Any], None]) -> None:
    """`set_exception` fails a future in this way, but one that `then` has made lacks it."""
    future._set_unwrap_func(check)


def is_shared(value: Any) -> bool:
    """For a tensor or a storage. A typed storage's own method warns that it is deprecated."""
    return bool(
        (value._untyped_storage if type(value) is torch.TypedStorage else value).is_shared()
    )


# Autograd

ACCUMULATOR: Any = _C._functions.AccumulateGrad
"""The class of a leaf's node, whose `variable` is the leaf."""
DDP_OUTPUT: Any = torch.nn.parallel.distributed._DDPSink._backward_cls
"""The class of the node that `DistributedDataParallel` puts after its module's output."""

run_backward: Callable[..., Any] = _engine.run_backward
"""`grad` and `backward` take longer to check their arguments than this does on a small graph."""

hooks_of: Callable[[torch.Tensor], dict[int, Any] | None] = operator.attrgetter("_backward_hooks")
"""Those from `Tensor.register_hook`. Nothing public lists them, or keeps them from running."""


def after_backward_pass(callback: Callable[[], object]) -> None:
    """If this thread is in a backward pass, call `callback` when that ends, as DDP's own are."""
    if _C._current_graph_task_id() != -1:
        _engine.queue_callback(callback)


def leaf_in_reducer() -> torch.Tensor | None:
    """The leaf whose gradient has made DDP's C++ call the backend, if that is who has called.

    The sign is that no Python code lies between ours and the start of the backward pass.
    """
    node = _C._current_autograd_node()
    if type(node) is not ACCUMULATOR:
        return None
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith("zmqdist."):
        frame = frame.f_back
    is_from_cpp = frame and frame.f_code is torch.autograd.graph._engine_run_backward.__code__
    return node.variable if is_from_cpp else None


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def take_over_ddp(node: Any) -> tuple[Any, Callable[[], object] | None]:
    """The module of a `DDP_OUTPUT`, if it is alive, and what to call once its gradients are in.

    With `static_graph`, the node would have the first step's gradients averaged as soon as torch's
    engine returns. After this call it leaves that to the caller.
    """
    ddp = node.ddp_weakref()
    if ddp is None or not ddp.static_graph or ddp._static_graph_delay_allreduce_enqueued:
        return ddp, None
    ddp._static_graph_delay_allreduce_enqueued = True
    return ddp, ddp.reducer._delay_all_reduce
