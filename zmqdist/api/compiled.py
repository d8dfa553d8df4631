"""Records a call as an operator, while `torch.compile` traces it.

The compiler imports this module when it first needs it. One operator serves every call. Each call
also writes to one token, so the compiler can neither drop a call nor change the order of two.
"""

from __future__ import annotations

import ast
import functools
from typing import Any

import torch

import zmqdist
from zmqdist.process_group.group import ProcessGroup, member_of, public_group
from zmqdist.process_group.member import MEMBERS
from zmqdist.transports.reduce_op import Premultiplied, ReduceOp

Tensors = list[torch.Tensor]
_token = torch.zeros(1, device="cpu")


class _Done:
    """A recorded call blocks, so there is nothing left to wait for."""

    def wait(self, timeout: object = None) -> bool:
        return True


def record(entry: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The arguments that are not tensors become text, in which a list says where the tensors go."""
    name, parameters, writes = entry.call_form
    given = {**dict(zip(parameters, args, strict=False)), **kwargs}
    is_async, group = given.pop("async_op", False), _key_of(given.pop("group", None))
    outputs: Tensors = []
    inputs: Tensors = []
    forms = [_form_of(given[key], outputs if key == writes else inputs) for key in given]
    is_from_anybody = name in ("recv", "sendrecv") and given.get("src") is None
    if writes is None or group is None or is_from_anybody or None in forms:
        return _call_outside_graph(entry, args, kwargs)
    text = ", ".join([f"'{key}': {form}" for key, form in zip(given, forms, strict=True)])
    _call(name, f"{{{text}}}", writes, group, outputs, inputs, _token)
    return _Done() if is_async else given["src"] if name in ("recv", "sendrecv") else None


@torch.compiler.disable(reason="it needs tensors, a known source, and no isend or irecv")  # type: ignore[untyped-decorator,no-untyped-call]
def _call_outside_graph(entry: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return entry(*args, **kwargs)


def _key_of(group: Any) -> str | None:
    if group is None:
        return ""
    if isinstance(group, ProcessGroup):
        return member_of(group).key
    return None if isinstance(group, int) else f"torch {group.group_name}"


def _form_of(value: Any, tensors: Tensors) -> str | None:
    start = len(tensors)
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return f"[{start}]"
    if isinstance(value, Premultiplied):
        return f"{{{value.factor}}}"
    if isinstance(value, (list, tuple)):
        if all(isinstance(each, int) for each in value):
            return f"({''.join([f'{each},' for each in value])})"
        tensors.extend(value)
        return f"[{start}, {len(tensors)}]" if isinstance(value[0], torch.Tensor) else None
    if isinstance(value, (ReduceOp, torch.distributed.ReduceOp.RedOpType)):
        return f"'{value.name}'"
    return repr(value) if value is None or isinstance(value, (int, float, str)) else None


@torch.library.custom_op("zmqdist::call", mutates_args=("outputs", "token"))
def _call(
    name: str,
    text: str,
    writes: str,
    group: str,
    outputs: list[torch.Tensor],
    inputs: list[torch.Tensor],
    token: torch.Tensor,
) -> None:
    arguments = {
        key: _value_of(form, outputs if key == writes else inputs)
        for key, form in _parse(text).items()
    }
    getattr(zmqdist, name)(**arguments, group=public_group(MEMBERS[group]) if group else None)


_parse = functools.lru_cache(maxsize=1024)(ast.literal_eval)


def _value_of(form: Any, tensors: Tensors) -> Any:
    if isinstance(form, list):
        return tensors[form[0]] if len(form) == 1 else tensors[form[0] : form[1]]
    if isinstance(form, set):
        return ReduceOp.PREMUL_SUM(*form)
    return list(form) if isinstance(form, tuple) else form
