"""The reductions that the engine lacks. Each runs as one task, made of the engine's collectives."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch

from zmqdist.base.arrays import as_array
from zmqdist.errors import MismatchError
from zmqdist.process_group import object_exchange
from zmqdist.process_group.member import Member


def is_integer(tensor: torch.Tensor) -> bool:
    dtype = tensor.dtype
    return not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool)


def average_integers(
    member: Member, operation: str, add_up: Callable[[], object], output: torch.Tensor | None
) -> Exception | None:
    """Sum in the tensor's own dtype, and then divide, rounding toward zero. NCCL does the same.

    `add_up` writes the sum to `output`, which is None on a rank that gets no result.
    """
    try:
        # Without this round, a rank that asked for a sum would not be found to differ.
        object_exchange.all_gather(member, f"{operation}(AVG of integers)", None)
        add_up()
    except (MismatchError, TypeError, ValueError) as error:  # these leave the group usable
        return error
    if output is not None:
        array = as_array(output, operation, writable=True)
        total = array.astype(np.uint64 if array.dtype.kind == "u" else np.int64)
        size = total.dtype.type(member.size)
        array[...] = (total - np.fmod(total, size)) // size
    return None


def sum_sparse(member: Member, tensor: torch.Tensor) -> Exception | None:
    """Sum a sparse tensor in place, such as the gradient of a sparse embedding."""
    own = tensor.detach().coalesce()
    try:
        parts = object_exchange.all_gather(
            member, "all_reduce(sparse)", (own.indices(), own.values())
        )
    except MismatchError as error:
        return error
    indices, values = zip(*parts, strict=True)
    total = torch.sparse_coo_tensor(
        torch.cat(indices, 1), torch.cat(values), own.shape, device="cpu", check_invariants=True
    )
    with torch.no_grad():
        tensor.copy_(total.coalesce())
    return None
