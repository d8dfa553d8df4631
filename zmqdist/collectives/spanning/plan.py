"""A collective's arguments as pieces, as the C core sees them on one host."""

from __future__ import annotations

import hashlib
from typing import Any, NamedTuple

import numpy as np

from zmqdist.tensors import Array, describe, dtype_name

NOTHING: Array = np.empty(0, np.uint8)


class Plan(NamedTuple):
    signature: int
    """Equal on all ranks if their calls fit together."""
    balance: int
    """Sums to zero over all ranks, modulo 2**64, if each piece is what its receiver expects."""
    sends: list[Array]
    receives: list[Array]
    """For a reduction, only this rank's own entry."""


def plan_for(operation: str, arguments: tuple[Any, ...], rank: int, names: tuple[int, ...]) -> Plan:
    size = len(names)
    sends, receives = [NOTHING] * size, [NOTHING] * size
    shared: list[Any] = [int(each) for each in arguments if isinstance(each, int)]
    pairwise = False

    def parts(array: Array) -> list[Array]:
        return np.split(array.reshape(-1), size)

    call: Any = (operation, *arguments)
    match call:
        case ("broadcast" | "all_reduce", array, _):
            shared.append(describe(array))
        case ("reduce", array, _, root):
            shared.append(describe(array))
            sends[names.index(root)] = array
            receives[rank] = array if root == names[rank] else NOTHING
        case ("all_gather", outputs, _):
            shared += map(describe, outputs)
            receives = outputs
        case ("all_gather_single", output, array):
            shared.append(describe(array))
            receives = parts(output)
        case ("reduce_scatter", output, inputs, _):
            shared += map(describe, inputs)
            sends, receives[rank] = inputs, output
        case ("reduce_scatter_single", output, array, _):
            shared.append(describe(array))
            sends, receives[rank] = parts(array), output
        case ("gather", outputs, array, root):
            sends[names.index(root)], receives, pairwise = array, outputs or receives, True
        case ("scatter", array, inputs, root):
            sends, receives[names.index(root)], pairwise = inputs or sends, array, True
        case ("all_to_all" | "all_to_all_single", outputs, inputs):
            sends, receives, pairwise = inputs, outputs, True

    balance = 0
    for peer in range(size) if pairwise else ():
        balance += _piece_hash(rank, peer, sends[peer]) - _piece_hash(peer, rank, receives[peer])
    return Plan(digest(operation, shared), balance % 2**64, sends, receives)


def digest(*facts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(facts).encode(), digest_size=8).digest(), "little")


def _piece_hash(source: int, target: int, piece: Array) -> int:
    return (
        digest(source, target, dtype_name(piece.dtype), piece.squeeze().shape) if piece.size else 0
    )
