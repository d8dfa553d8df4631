"""The collectives on arrays, with torch's names and argument order.

Each hands its arguments to the group's engine, which checks them.

Every rank of the group must make the same calls in the same order. With `async_op` a call returns
a `Work`; otherwise None. `src` and `dst` are global ranks, `group_src` and `group_dst` group ranks.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from zmqdist.api.groups import Group, default, engine_of
from zmqdist.base.units import Timeout, to_seconds
from zmqdist.process_group.work import Work
from zmqdist.transports.reduce_op import ReduceOp


def barrier(
    group: Group = None,
    async_op: bool = False,
    device_ids: object = None,
    timeout: Timeout | None = None,
) -> Work | None:
    """Wait until every rank has come. `timeout` replaces the group's, and counts from now."""
    engine = default.engine if group is None else engine_of(group)
    return engine.barrier(async_op, None if timeout is None else to_seconds(timeout))


def monitored_barrier(
    group: Group = None, timeout: Timeout | None = None, wait_all_ranks: bool = False
) -> None:
    """A barrier whose timeout names the missing ranks: always all of them, and on every rank."""
    barrier(group, timeout=timeout)


def broadcast(
    tensor: Any,
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Work | None:
    """Copy `src`'s array into everybody else's: `dist.broadcast(weights, src=0)`."""
    engine = default.engine if group is None else engine_of(group)
    return engine.broadcast(tensor, src, group_src, async_op)


def all_reduce(
    tensor: Any, op: ReduceOp = ReduceOp.SUM, group: Group = None, async_op: bool = False
) -> Work | None:
    """Combine the ranks' arrays in place, to the same bits on all: `dist.all_reduce(gradients)`."""
    engine = default.engine if group is None else engine_of(group)
    return engine.all_reduce(tensor, op, async_op)


def reduce(
    tensor: Any,
    dst: int | None = None,
    op: ReduceOp = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Work | None:
    """Combine the ranks' arrays into `dst`'s, and leave the others unchanged."""
    engine = default.engine if group is None else engine_of(group)
    return engine.reduce(tensor, op, dst, group_dst, async_op)


def all_gather(
    tensor_list: Sequence[Any], tensor: Any, group: Group = None, async_op: bool = False
) -> Work | None:
    """Put rank i's array in `tensor_list[i]` on every rank. The sizes may differ by rank."""
    engine = default.engine if group is None else engine_of(group)
    return engine.all_gather(tensor_list, tensor, async_op)


def all_gather_single(
    output_tensor: Any, input_tensor: Any, group: Group = None, async_op: bool = False
) -> Work | None:
    """Put the ranks' equal arrays one after another in `output_tensor`, on every rank."""
    engine = default.engine if group is None else engine_of(group)
    return engine.all_gather_single(output_tensor, input_tensor, async_op)


def gather(
    tensor: Any,
    gather_list: Sequence[Any] | None = None,
    dst: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Work | None:
    """Put rank i's array in `gather_list[i]` on `dst` (0 unless given). The sizes may differ."""
    dst = 0 if dst is None and group_dst is None else dst
    engine = default.engine if group is None else engine_of(group)
    return engine.gather(gather_list, tensor, dst, group_dst, async_op)


def scatter(
    tensor: Any,
    scatter_list: Sequence[Any] | None = None,
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Work | None:
    """Put `scatter_list[i]` of `src` (0 unless given) in rank i's array. The sizes may differ."""
    src = 0 if src is None and group_src is None else src
    engine = default.engine if group is None else engine_of(group)
    return engine.scatter(tensor, scatter_list, src, group_src, async_op)


def reduce_scatter(
    output: Any,
    input_list: Sequence[Any],
    op: ReduceOp = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """Combine everybody's `input_list[i]` into rank i's `output`. The sizes may differ by i."""
    engine = default.engine if group is None else engine_of(group)
    return engine.reduce_scatter(output, input_list, op, async_op)


def reduce_scatter_single(
    output: Any,
    input: Any,
    op: ReduceOp = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """Combine the ranks' inputs, and put the i-th equal part in rank i's `output`."""
    engine = default.engine if group is None else engine_of(group)
    return engine.reduce_scatter_single(output, input, op, async_op)


def all_to_all(
    output_tensor_list: Sequence[Any],
    input_tensor_list: Sequence[Any],
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """Put rank i's `input_tensor_list[j]` in rank j's `output_tensor_list[i]`. Any sizes."""
    engine = default.engine if group is None else engine_of(group)
    return engine.all_to_all(output_tensor_list, input_tensor_list, async_op)


def all_to_all_single(
    output: Any,
    input: Any,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """`all_to_all` on runs of rows: equal ones, or as many rows as the split sizes say."""
    engine = default.engine if group is None else engine_of(group)
    return engine.all_to_all_single(output, input, output_split_sizes, input_split_sizes, async_op)


all_gather_into_tensor = all_gather_single
reduce_scatter_tensor = reduce_scatter_single
