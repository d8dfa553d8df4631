"""Makes every group that would be gloo's one of ours, while torch still reports it as gloo's."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch

from zmqdist.errors import DistBackendError
from zmqdist.private.torch import report_backend, wrap_group_maker


def install() -> None:
    """Raises `DistBackendError` if this torch lacks something that the switch needs."""
    try:
        wrap_group_maker(_replacing_gloo)
    except AttributeError as error:
        raise _unsupported(str(error)) from None


def _replacing_gloo(new_group: Callable[..., Any]) -> Callable[..., Any]:
    c10d: Any = torch.distributed.distributed_c10d
    ours, signature = c10d.Backend.ZMQDIST, inspect.signature(new_group)

    @functools.wraps(new_group)
    def new_group_without_gloo(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        asked = call.arguments["backend"]
        if not _is_all_gloo(c10d.BackendConfig(asked).get_device_backend_map(), asked):
            return new_group(*args, **kwargs)

        from zmqdist.torch_backend.group import Group

        call.arguments["backend"] = ours
        group, store = new_group(*call.args, **call.kwargs)
        if isinstance(group, Group):
            group.reported_name = "gloo"
            report_backend(group, store, asked)
        elif isinstance(group, c10d.ProcessGroup):
            raise _unsupported("it made a group of its own when it was asked for zmqdist's")
        return group, store

    return new_group_without_gloo


def _is_all_gloo(backends_by_device: dict[str, str], asked: str) -> bool:
    if backends_by_device.get("cpu") != "gloo":
        return False
    if set(backends_by_device.values()) == {"gloo"}:
        return True
    warnings.warn(
        f"ZMQDIST_REPLACE_GLOO leaves the group for {asked!r} on gloo, because the group has "
        "another backend too. Make a group of its own for the CPU, with new_group(backend='gloo').",
        RuntimeWarning,
        stacklevel=3,
    )
    return False


def _unsupported(reason: str) -> DistBackendError:
    return DistBackendError(
        f"ZMQDIST_REPLACE_GLOO cannot work with torch {torch.__version__}: {reason}. "
        "Unset the variable, or install torch 2.13 or 2.14."
    )
