"""Makes every group that would be gloo's one of ours, while torch still reports it as gloo's.

torch has no public way to replace a built-in backend. This wraps the private function that makes
every group, asks it for our backend, and then puts the name that the program gave in torch's
records.
"""

from __future__ import annotations

import functools
import inspect
import operator
import warnings
from collections.abc import Callable
from typing import Any

import torch

from zmqdist.errors import DistBackendError

_PRIVATE_NAMES = (
    "_new_process_group_helper",
    "_world.pg_map",
    "_world.pg_backend_config",
    "BackendConfig.get_device_backend_map",
    "Backend.ZMQDIST",
)


def install() -> None:
    """Raises `DistBackendError` if this torch lacks something that the switch needs."""
    c10d: Any = getattr(torch.distributed, "distributed_c10d", None)
    for name in _PRIVATE_NAMES:
        try:
            operator.attrgetter(name)(c10d)
        except AttributeError:
            raise _unsupported(f"it has no torch.distributed.distributed_c10d.{name}") from None
    if "backend" not in inspect.signature(c10d._new_process_group_helper).parameters:
        raise _unsupported("its _new_process_group_helper has no argument named 'backend'")
    c10d._new_process_group_helper = _replacing_gloo(c10d._new_process_group_helper, c10d)


def _replacing_gloo(new_group: Callable[..., Any], c10d: Any) -> Callable[..., Any]:
    signature = inspect.signature(new_group)

    @functools.wraps(new_group)
    def new_group_without_gloo(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        asked = call.arguments["backend"]
        config = c10d.BackendConfig(asked)
        if not _is_all_gloo(config.get_device_backend_map(), asked):
            return new_group(*args, **kwargs)

        from zmqdist.torch_backend.group import Group

        call.arguments["backend"] = "zmqdist"
        group, store = new_group(*call.args, **call.kwargs)
        if isinstance(group, Group):
            group.reported_name = "gloo"
            c10d._world.pg_map[group] = (asked, store)
            c10d._world.pg_backend_config[group] = str(config)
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
