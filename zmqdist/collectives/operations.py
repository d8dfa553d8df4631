"""The collectives on arrays, with torch's names and argument order.

Each first offers its arguments to the C core, which takes a blocking call on contiguous numpy
arrays at once. What it declines goes through `Call`, and reaches the same C function from there.

Every rank of the group must make the same calls in the same order. With `async_op` a call returns
a `Work`; otherwise None. `src` and `dst` are global ranks, `group_src` and `group_dst` group ranks.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

from zmqdist.collectives.call import Call, global_rank, start
from zmqdist.collectives.work import Work
from zmqdist.collectives.world import Group, default, exchange_of, find_for
from zmqdist.tensors import Array, describe
from zmqdist.transports.reduce_op import ReduceOp
from zmqdist.units import Timeout, to_seconds


def barrier(
    group: Group = None,
    async_op: bool = False,
    device_ids: object = None,
    timeout: Timeout | None = None,
) -> Work | None:
    """Wait until every rank has come. `timeout` replaces the group's for this call."""
    core = default.exchange if group is None else exchange_of(group)
    if not async_op and timeout is None and core.barrier():
        return None
    if not (found := find_for("barrier", group)):
        return None
    link = found._link
    seconds = None if timeout is None else to_seconds(timeout)

    def task() -> list[Any]:
        with link.watch.patience(seconds):
            link.call("barrier")
        return []

    return start(found, "barrier", task, async_op)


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
    core = default.exchange if group is None else exchange_of(group)
    if not async_op and group_src is None and core.broadcast(tensor, src):
        return None
    if not (found := find_for("broadcast", group)):
        return None
    call, root = Call("broadcast", found), global_rank(found, "src", src, group_src)
    return call.run(async_op, call.updates(tensor, "tensor", written=root != call.me), root)


def all_reduce(
    tensor: Any, op: ReduceOp = ReduceOp.SUM, group: Group = None, async_op: bool = False
) -> Work | None:
    """Combine the ranks' arrays in place, to the same bits on all: `dist.all_reduce(gradients)`."""
    core = default.exchange if group is None else exchange_of(group)
    if not async_op and core.all_reduce(tensor, op):
        return None
    if not (found := find_for("all_reduce", group)):
        return None
    call = Call("all_reduce", found)
    return call.run(async_op, call.writes(tensor, "tensor"), call.op(op))


def reduce(
    tensor: Any,
    dst: int | None = None,
    op: ReduceOp = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Work | None:
    """Combine the ranks' arrays into `dst`'s, and leave the others unchanged."""
    core = default.exchange if group is None else exchange_of(group)
    if not async_op and group_dst is None and core.reduce(tensor, op, dst):
        return None
    if not (found := find_for("reduce", group)):
        return None
    call, root = Call("reduce", found), global_rank(found, "dst", dst, group_dst)
    array = call.updates(tensor, "tensor", written=root == call.me)
    return call.run(async_op, array, call.op(op), root)


def all_gather(
    tensor_list: Sequence[Any], tensor: Any, group: Group = None, async_op: bool = False
) -> Work | None:
    """Put rank i's array in `tensor_list[i]` on every rank. The sizes may differ by rank."""
    core = default.exchange if group is None else exchange_of(group)
    if not async_op and core.all_gather(tensor_list, tensor):
        return None
    if not (found := find_for("all_gather", group)):
        return None
    call = Call("all_gather", found)
    own, outputs = call.reads(tensor, "tensor"), call.writes_each(tensor_list, "tensor_list")
    call.check_size(outputs[found.rank()], f"tensor_list[{found.rank()}]", own)
    return call.run(async_op, outputs, own)


def all_gather_single(
    output_tensor: Any, input_tensor: Any, group: Group = None, async_op: bool = False
) -> Work | None:
    """Put the ranks' equal arrays one after another in `output_tensor`, on every rank."""
    core = default.exchange if group is None else exchange_of(group)
    if not async_op and core.all_gather_single(output_tensor, input_tensor):
        return None
    if not (found := find_for("all_gather_single", group)):
        return None
    call = Call("all_gather_single", found)
    own, output = (
        call.reads(input_tensor, "input_tensor"),
        call.writes(output_tensor, "output_tensor"),
    )
    call.check_size(output, "output_tensor", own, found.size())
    return call.run(async_op, output, own)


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
    core = default.exchange if group is None else exchange_of(group)
    if not async_op and group_dst is None and core.gather(gather_list, tensor, dst):
        return None
    if not (found := find_for("gather", group)):
        return None
    call, root = Call("gather", found), global_rank(found, "dst", dst, group_dst)
    own = call.reads(tensor, "tensor")
    if root != call.me:
        call.only_at(root, gather_list, "gather_list")
        return call.run(async_op, None, own, root)
    return call.run(async_op, call.writes_each(gather_list, "gather_list"), own, root)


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
    core = default.exchange if group is None else exchange_of(group)
    if not async_op and group_src is None and core.scatter(tensor, scatter_list, src):
        return None
    if not (found := find_for("scatter", group)):
        return None
    call, root = Call("scatter", found), global_rank(found, "src", src, group_src)
    own = call.writes(tensor, "tensor")
    if root != call.me:
        call.only_at(root, scatter_list, "scatter_list")
        return call.run(async_op, own, None, root)
    return call.run(async_op, own, call.reads_each(scatter_list, "scatter_list"), root)


def reduce_scatter(
    output: Any,
    input_list: Sequence[Any],
    op: ReduceOp = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """Combine everybody's `input_list[i]` into rank i's `output`. The sizes may differ by i."""
    core = default.exchange if group is None else exchange_of(group)
    if not async_op and core.reduce_scatter(output, input_list, op):
        return None
    if not (found := find_for("reduce_scatter", group)):
        return None
    call = Call("reduce_scatter", found)
    own, inputs = call.writes(output, "output"), call.reads_each(input_list, "input_list")
    call.check_size(own, "output", inputs[found.rank()])
    return call.run(async_op, own, inputs, call.op(op))


def reduce_scatter_single(
    output: Any,
    input: Any,
    op: ReduceOp = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """Combine the ranks' inputs, and put the i-th equal part in rank i's `output`."""
    core = default.exchange if group is None else exchange_of(group)
    if not async_op and core.reduce_scatter_single(output, input, op):
        return None
    if not (found := find_for("reduce_scatter_single", group)):
        return None
    call = Call("reduce_scatter_single", found)
    own, whole = call.writes(output, "output"), call.reads(input, "input")
    call.check_size(whole, "input", own, found.size())
    return call.run(async_op, own, whole, call.op(op))


def all_to_all(
    output_tensor_list: Sequence[Any],
    input_tensor_list: Sequence[Any],
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """Put rank i's `input_tensor_list[j]` in rank j's `output_tensor_list[i]`. Any sizes."""
    core = default.exchange if group is None else exchange_of(group)
    if not async_op and core.all_to_all(output_tensor_list, input_tensor_list):
        return None
    if not (found := find_for("all_to_all", group)):
        return None
    call = Call("all_to_all", found)
    outputs = call.writes_each(output_tensor_list, "output_tensor_list")
    return call.run(async_op, outputs, call.reads_each(input_tensor_list, "input_tensor_list"))


def all_to_all_single(
    output: Any,
    input: Any,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """`all_to_all` on runs of rows: equal ones, or as many rows as the split sizes say."""
    core = default.exchange if group is None else exchange_of(group)
    even = output_split_sizes is None and input_split_sizes is None
    if not async_op and even and type(output) is not list and core.all_to_all_single(output, input):
        return None
    if not (found := find_for("all_to_all_single", group)):
        return None
    call = Call("all_to_all_single", found)
    target, source = call.writes(output, "output"), call.reads(input, "input")
    outputs = _rows(call, target, output_split_sizes, "output")
    inputs = _rows(call, source, input_split_sizes, "input")
    flat = target.shape[1:] != source.shape[1:] and target.size > 0 and source.size > 0

    def cut(output: Array, input: Array) -> tuple[list[Array], list[Array]]:
        return (
            [output[rows].reshape(-1) if flat else output[rows] for rows in outputs],
            [input[rows].reshape(-1) if flat else input[rows] for rows in inputs],
        )

    call.arrange = cut
    return call.run(async_op, target, source)


def _rows(call: Call, array: Array, sizes: Sequence[int] | None, what: str) -> list[slice]:
    ranks = call.group.size()
    if array.ndim == 0:
        raise call.error(f"{what} has no rows to split")
    try:
        sizes = [] if sizes is None else [operator.index(size) for size in sizes]
    except TypeError:
        raise TypeError(f"{what}_split_sizes must be a list of ints, not {sizes!r}") from None
    if not sizes:
        if len(array) % ranks:
            raise call.error(
                f"the rows of {what}, {describe(array)}, do not divide among {ranks} ranks"
            )
        sizes = [len(array) // ranks] * ranks
    if len(sizes) != ranks or min(sizes) < 0 or sum(sizes) != len(array):
        raise call.error(
            f"{what}_split_sizes must be {ranks} counts that add up to {len(array)}, not {sizes}"
        )
    return [slice(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]


all_gather_into_tensor = all_gather_single
reduce_scatter_tensor = reduce_scatter_single
