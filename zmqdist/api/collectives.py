"""The collectives that move arrays, with torch's names and argument order.

Each function hands its arguments to the group's engine, which checks them. Every rank of the group
must make the same calls in the same order. The examples in the docstrings are for two ranks.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, overload

from zmqdist.api.entries import passes_on
from zmqdist.api.groups import Group, engine_of
from zmqdist.base.arrays import Rows
from zmqdist.base.units import Timeout, to_seconds
from zmqdist.process_group.work import Work


@overload
def barrier(
    group: Group = ...,
    *,
    async_op: Literal[True],
    device_ids: object = ...,
    timeout: Timeout | None = ...,
) -> Work: ...
@overload
def barrier(
    group: Group = ...,
    async_op: bool = ...,
    device_ids: object = ...,
    timeout: Timeout | None = ...,
) -> Work | None: ...
@passes_on("async_op")
def barrier(
    group: Group = None,
    async_op: bool = False,
    device_ids: object = None,
    timeout: Timeout | None = None,
) -> Work | None:
    """Wait until every rank of the group has called `barrier`.

    Args:
        group: The group to use; the default group if None.
        async_op: Return a `Work` at once, instead of waiting until the call has completed.
        device_ids: Ignored; accepted for programs written for torch.
        timeout: Seconds or a `timedelta`, counted from this call; the group's timeout if None.

    Returns:
        A `Work` if `async_op` is true, and otherwise None.

    Raises:
        MismatchError: Another rank called a different collective.
        PeerFailedError: A rank of the group has died or left.
        DistTimeoutError: A rank did not make the call in time.

    Example:
        >>> dist.barrier()
    """
    return engine_of(group).barrier(async_op, None if timeout is None else to_seconds(timeout))


def monitored_barrier(
    group: Group = None, timeout: Timeout | None = None, wait_all_ranks: bool = False
) -> None:
    """Wait until every rank of the group has arrived, and name those that do not.

    This is the same as `barrier`, whose timeout also names every missing rank, on every rank.

    Args:
        group: The group to use; the default group if None.
        timeout: Seconds or a `timedelta`, counted from this call; the group's timeout if None.
        wait_all_ranks: Ignored, since all the missing ranks are always named.

    Raises:
        PeerFailedError: A rank of the group has died or left.
        DistTimeoutError: A rank did not make the call in time.
    """
    barrier(group, timeout=timeout)


@overload
def broadcast(
    tensor: Any,
    src: int | None = ...,
    group: Group = ...,
    *,
    async_op: Literal[True],
    group_src: int | None = ...,
) -> Work: ...
@overload
def broadcast(
    tensor: Any,
    src: int | None = ...,
    group: Group = ...,
    async_op: bool = ...,
    group_src: int | None = ...,
) -> Work | None: ...
@passes_on("tensor", "src", "group_src", "async_op", writes="tensor")
def broadcast(
    tensor: Any,
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Work | None:
    """Copy the array of rank `src` into the array of every other rank.

    Args:
        tensor: An array or CPU tensor, of the same dtype and shape on every rank. It is read on
            `src`, and written on the others.
        src: The global rank that has the data.
        group: The group to use; the default group if None.
        async_op: Return a `Work` at once, instead of waiting until the call has completed.
        group_src: The same rank counted within the group. Give it in place of `src`.

    Returns:
        A `Work` if `async_op` is true, and otherwise None.

    Raises:
        MismatchError: The ranks' calls do not fit together. No array has changed.
        PeerFailedError: A rank of the group has died or left.
        DistTimeoutError: A rank did not make the call in time.

    Example:
        >>> weights = np.arange(3.0) if dist.get_rank() == 0 else np.empty(3)
        >>> dist.broadcast(weights, src=0)
        >>> weights
        array([0., 1., 2.])
    """
    return engine_of(group).broadcast(tensor, src, group_src, async_op)


@overload
def all_gather(
    tensor_list: Rows, tensor: Any, group: Group = ..., *, async_op: Literal[True]
) -> Work: ...
@overload
def all_gather(
    tensor_list: Rows, tensor: Any, group: Group = ..., async_op: bool = ...
) -> Work | None: ...
@passes_on("tensor_list", "tensor", "async_op", writes="tensor_list")
def all_gather(
    tensor_list: Rows, tensor: Any, group: Group = None, async_op: bool = False
) -> Work | None:
    """Give every rank a copy of every rank's array. The sizes may differ between ranks.

    Args:
        tensor_list: One writable array for each rank. Entry i receives the array of group rank i.
        tensor: This rank's array or CPU tensor.
        group: The group to use; the default group if None.
        async_op: Return a `Work` at once, instead of waiting until the call has completed.

    Returns:
        A `Work` if `async_op` is true, and otherwise None.

    Raises:
        MismatchError: The ranks' calls do not fit together. No array has changed.
        PeerFailedError: A rank of the group has died or left.
        DistTimeoutError: A rank did not make the call in time.

    Example:
        >>> pieces = [np.empty(2) for _ in range(dist.get_world_size())]
        >>> dist.all_gather(pieces, np.full(2, float(dist.get_rank())))  # on two ranks
        >>> pieces
        [array([0., 0.]), array([1., 1.])]
    """
    return engine_of(group).all_gather(tensor_list, tensor, async_op)


@overload
def all_gather_single(
    output_tensor: Any, input_tensor: Any, group: Group = ..., *, async_op: Literal[True]
) -> Work: ...
@overload
def all_gather_single(
    output_tensor: Any, input_tensor: Any, group: Group = ..., async_op: bool = ...
) -> Work | None: ...
@passes_on("output_tensor", "input_tensor", "async_op", writes="output_tensor")
def all_gather_single(
    output_tensor: Any, input_tensor: Any, group: Group = None, async_op: bool = False
) -> Work | None:
    """Put the ranks' equally sized arrays one after another in one output, on every rank.

    `all_gather_into_tensor` is another name for this function.

    Args:
        output_tensor: A writable array with room for one input from each rank.
        input_tensor: This rank's array or CPU tensor.
        group: The group to use; the default group if None.
        async_op: Return a `Work` at once, instead of waiting until the call has completed.

    Returns:
        A `Work` if `async_op` is true, and otherwise None.

    Raises:
        MismatchError: The ranks' calls do not fit together. No array has changed.
        PeerFailedError: A rank of the group has died or left.
        DistTimeoutError: A rank did not make the call in time.

    Example:
        >>> everything = np.empty(4)
        >>> dist.all_gather_single(everything, np.full(2, float(dist.get_rank())))  # on two ranks
        >>> everything
        array([0., 0., 1., 1.])
    """
    return engine_of(group).all_gather_single(output_tensor, input_tensor, async_op)


@overload
def gather(
    tensor: Any,
    gather_list: Rows | None = ...,
    dst: int | None = ...,
    group: Group = ...,
    *,
    async_op: Literal[True],
    group_dst: int | None = ...,
) -> Work: ...
@overload
def gather(
    tensor: Any,
    gather_list: Rows | None = ...,
    dst: int | None = ...,
    group: Group = ...,
    async_op: bool = ...,
    group_dst: int | None = ...,
) -> Work | None: ...
@passes_on("gather_list", "tensor", "dst", "group_dst", "async_op", writes="gather_list")
def gather(
    tensor: Any,
    gather_list: Rows | None = None,
    dst: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Work | None:
    """Give rank `dst` a copy of every rank's array. The sizes may differ between ranks.

    Args:
        tensor: This rank's array or CPU tensor.
        gather_list: On `dst`, one writable array for each rank, in group order. None on the others.
        dst: The global rank that gets the arrays; 0 unless given.
        group: The group to use; the default group if None.
        async_op: Return a `Work` at once, instead of waiting until the call has completed.
        group_dst: The same rank counted within the group. Give it in place of `dst`.

    Returns:
        A `Work` if `async_op` is true, and otherwise None.

    Raises:
        MismatchError: The ranks' calls do not fit together. No array has changed.
        PeerFailedError: A rank of the group has died or left.
        DistTimeoutError: A rank did not make the call in time.

    Example:
        >>> pieces = [np.empty(1), np.empty(1)] if dist.get_rank() == 0 else None
        >>> dist.gather(np.array([10.0 * dist.get_rank()]), pieces, dst=0)  # on two ranks
        >>> if dist.get_rank() == 0:
        ...     assert pieces == [[0], [10]]
    """
    return engine_of(group).gather(gather_list, tensor, dst, group_dst, async_op)


@overload
def scatter(
    tensor: Any,
    scatter_list: Rows | None = ...,
    src: int | None = ...,
    group: Group = ...,
    *,
    async_op: Literal[True],
    group_src: int | None = ...,
) -> Work: ...
@overload
def scatter(
    tensor: Any,
    scatter_list: Rows | None = ...,
    src: int | None = ...,
    group: Group = ...,
    async_op: bool = ...,
    group_src: int | None = ...,
) -> Work | None: ...
@passes_on("tensor", "scatter_list", "src", "group_src", "async_op", writes="tensor")
def scatter(
    tensor: Any,
    scatter_list: Rows | None = None,
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Work | None:
    """Give each rank one of the arrays of rank `src`. The sizes may differ between ranks.

    Args:
        tensor: A writable array or CPU tensor, which receives this rank's piece.
        scatter_list: On `src`, one array for each rank, in group order. None on the others.
        src: The global rank that has the arrays; 0 unless given.
        group: The group to use; the default group if None.
        async_op: Return a `Work` at once, instead of waiting until the call has completed.
        group_src: The same rank counted within the group. Give it in place of `src`.

    Returns:
        A `Work` if `async_op` is true, and otherwise None.

    Raises:
        MismatchError: The ranks' calls do not fit together. No array has changed.
        PeerFailedError: A rank of the group has died or left.
        DistTimeoutError: A rank did not make the call in time.

    Example:
        >>> pieces = [np.zeros(2), np.ones(2)] if dist.get_rank() == 0 else None
        >>> mine = np.empty(2)
        >>> dist.scatter(mine, pieces, src=0)  # on two ranks
        >>> assert (mine == dist.get_rank()).all()
    """
    return engine_of(group).scatter(tensor, scatter_list, src, group_src, async_op)


@overload
def all_to_all(
    output_tensor_list: Rows,
    input_tensor_list: Rows,
    group: Group = ...,
    *,
    async_op: Literal[True],
) -> Work: ...
@overload
def all_to_all(
    output_tensor_list: Rows, input_tensor_list: Rows, group: Group = ..., async_op: bool = ...
) -> Work | None: ...
@passes_on("output_tensor_list", "input_tensor_list", "async_op", writes="output_tensor_list")
def all_to_all(
    output_tensor_list: Rows,
    input_tensor_list: Rows,
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """Send a different array to each rank, and receive one from each. Any sizes will do.

    Args:
        output_tensor_list: One writable array for each rank. Entry i receives what group rank i
            sends to this rank.
        input_tensor_list: One array for each rank. Entry i goes to group rank i.
        group: The group to use; the default group if None.
        async_op: Return a `Work` at once, instead of waiting until the call has completed.

    Returns:
        A `Work` if `async_op` is true, and otherwise None.

    Raises:
        MismatchError: The ranks' calls do not fit together. No array has changed.
        PeerFailedError: A rank of the group has died or left.
        DistTimeoutError: A rank did not make the call in time.
    """
    return engine_of(group).all_to_all(output_tensor_list, input_tensor_list, async_op)


@overload
def all_to_all_single(
    output: Any,
    input: Any,
    output_split_sizes: Sequence[int] | None = ...,
    input_split_sizes: Sequence[int] | None = ...,
    group: Group = ...,
    *,
    async_op: Literal[True],
) -> Work: ...
@overload
def all_to_all_single(
    output: Any,
    input: Any,
    output_split_sizes: Sequence[int] | None = ...,
    input_split_sizes: Sequence[int] | None = ...,
    group: Group = ...,
    async_op: bool = ...,
) -> Work | None: ...
@passes_on(
    "output", "input", "output_split_sizes", "input_split_sizes", "async_op", writes="output"
)
def all_to_all_single(
    output: Any,
    input: Any,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """Split an array into runs of rows, send one run to each rank, and receive one from each.

    Args:
        output: A writable array or CPU tensor, which receives the runs in group order.
        input: The array to split along its first axis.
        output_split_sizes: The number of rows that come from each rank; equal runs if None.
        input_split_sizes: The number of rows that go to each rank; equal runs if None.
        group: The group to use; the default group if None.
        async_op: Return a `Work` at once, instead of waiting until the call has completed.

    Returns:
        A `Work` if `async_op` is true, and otherwise None.

    Raises:
        MismatchError: The ranks' calls do not fit together. No array has changed.
        PeerFailedError: A rank of the group has died or left.
        DistTimeoutError: A rank did not make the call in time.

    Example:
        >>> rank, received = dist.get_rank(), np.empty(2, int)
        >>> dist.all_to_all_single(received, np.array([10 * rank, 10 * rank + 1]))  # on two ranks
        >>> assert received.tolist() == [rank, 10 + rank]
    """
    return engine_of(group).all_to_all_single(
        output, input, output_split_sizes, input_split_sizes, async_op
    )


all_gather_into_tensor = all_gather_single
