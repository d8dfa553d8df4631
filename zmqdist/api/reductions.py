"""The collectives that combine arrays. What collectives.py says holds for these too."""

from __future__ import annotations

from typing import Any, Literal, overload

from zmqdist.api.entries import passes_on
from zmqdist.api.groups import Group, engine_of
from zmqdist.base.arrays import Rows
from zmqdist.process_group.work import Work
from zmqdist.transports.reduce_op import Op, ReduceOp


@overload
def all_reduce(
    tensor: Any, op: Op = ..., group: Group = ..., *, async_op: Literal[True]
) -> Work: ...
@overload
def all_reduce(
    tensor: Any, op: Op = ..., group: Group = ..., async_op: bool = ...
) -> Work | None: ...
@passes_on("tensor", "op", "async_op", writes="tensor")
def all_reduce(
    tensor: Any, op: Op = ReduceOp.SUM, group: Group = None, async_op: bool = False
) -> Work | None:
    """Combine `tensor` across all ranks, in place. Every rank ends with the same bits.

    Args:
        tensor: A writable array or CPU tensor, of the same dtype and shape on every rank.
        op: How to combine the elements: a `ReduceOp`, or its name.
        group: The group to use; the default group if None.
        async_op: Return a `Work` at once, instead of waiting until the call has completed.

    Returns:
        A `Work` if `async_op` is true, and otherwise None.

    Raises:
        MismatchError: The ranks' calls do not fit together. No array has changed.
        PeerFailedError: A rank of the group has died or left.
        DistTimeoutError: A rank did not make the call in time.

    Example:
        >>> total = np.ones(3)
        >>> dist.all_reduce(total)  # on two ranks
        >>> total
        array([2., 2., 2.])
    """
    return engine_of(group).all_reduce(tensor, op, async_op)


@overload
def reduce(
    tensor: Any,
    dst: int | None = ...,
    op: Op = ...,
    group: Group = ...,
    *,
    async_op: Literal[True],
    group_dst: int | None = ...,
) -> Work: ...
@overload
def reduce(
    tensor: Any,
    dst: int | None = ...,
    op: Op = ...,
    group: Group = ...,
    async_op: bool = ...,
    group_dst: int | None = ...,
) -> Work | None: ...
@passes_on("tensor", "op", "dst", "group_dst", "async_op", writes="tensor")
def reduce(
    tensor: Any,
    dst: int | None = None,
    op: Op = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Work | None:
    """Combine `tensor` across all ranks into the array of rank `dst`. The others are unchanged.

    Args:
        tensor: An array or CPU tensor, of the same dtype and shape on every rank.
        dst: The global rank that gets the result.
        op: How to combine the elements: a `ReduceOp`, or its name.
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
        >>> highest = np.array([dist.get_rank()])
        >>> dist.reduce(highest, dst=0, op=dist.ReduceOp.MAX)
        >>> if dist.get_rank() == 0:
        ...     assert highest[0] == dist.get_world_size() - 1
    """
    return engine_of(group).reduce(tensor, op, dst, group_dst, async_op)


@overload
def reduce_scatter(
    output: Any,
    input_list: Rows,
    op: Op = ...,
    group: Group = ...,
    *,
    async_op: Literal[True],
) -> Work: ...
@overload
def reduce_scatter(
    output: Any,
    input_list: Rows,
    op: Op = ...,
    group: Group = ...,
    async_op: bool = ...,
) -> Work | None: ...
@passes_on("output", "input_list", "op", "async_op", writes="output")
def reduce_scatter(
    output: Any,
    input_list: Rows,
    op: Op = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """Combine entry i of every rank's list, and give the result to group rank i.

    Args:
        output: A writable array or CPU tensor, which receives this rank's result.
        input_list: One array for each rank. The entries may differ in size from each other.
        op: How to combine the elements: a `ReduceOp`, or its name.
        group: The group to use; the default group if None.
        async_op: Return a `Work` at once, instead of waiting until the call has completed.

    Returns:
        A `Work` if `async_op` is true, and otherwise None.

    Raises:
        MismatchError: The ranks' calls do not fit together. No array has changed.
        PeerFailedError: A rank of the group has died or left.
        DistTimeoutError: A rank did not make the call in time.

    Example:
        >>> mine = np.empty(1)
        >>> dist.reduce_scatter(mine, [np.array([1.0]), np.array([10.0])])  # on two ranks
        >>> assert mine[0] == [2, 20][dist.get_rank()]
    """
    return engine_of(group).reduce_scatter(output, input_list, op, async_op)


@overload
def reduce_scatter_single(
    output: Any,
    input: Any,
    op: Op = ...,
    group: Group = ...,
    *,
    async_op: Literal[True],
) -> Work: ...
@overload
def reduce_scatter_single(
    output: Any, input: Any, op: Op = ..., group: Group = ..., async_op: bool = ...
) -> Work | None: ...
@passes_on("output", "input", "op", "async_op", writes="output")
def reduce_scatter_single(
    output: Any,
    input: Any,
    op: Op = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """Combine the ranks' inputs, and give the i-th equal part of the result to group rank i.

    `reduce_scatter_tensor` is another name for this function.

    Args:
        output: A writable array or CPU tensor, which receives this rank's part.
        input: An array with as many elements as all the outputs together.
        op: How to combine the elements: a `ReduceOp`, or its name.
        group: The group to use; the default group if None.
        async_op: Return a `Work` at once, instead of waiting until the call has completed.

    Returns:
        A `Work` if `async_op` is true, and otherwise None.

    Raises:
        MismatchError: The ranks' calls do not fit together. No array has changed.
        PeerFailedError: A rank of the group has died or left.
        DistTimeoutError: A rank did not make the call in time.
    """
    return engine_of(group).reduce_scatter_single(output, input, op, async_op)


@overload
def scan(
    tensor: Any, op: Op = ..., group: Group = ..., *, async_op: Literal[True], exclusive: bool = ...
) -> Work: ...
@overload
def scan(
    tensor: Any, op: Op = ..., group: Group = ..., async_op: bool = ..., *, exclusive: bool = ...
) -> Work | None: ...
@passes_on("tensor", "op", "exclusive", "async_op", writes="tensor")
def scan(
    tensor: Any,
    op: Op = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    *,
    exclusive: bool = False,
) -> Work | None:
    """Combine the arrays of the ranks from the first up to this one, in place.

    Args:
        tensor: A writable array or CPU tensor, of the same dtype and shape on every rank.
        op: How to combine the elements: a `ReduceOp`, or its name.
        group: The group to use; the default group if None.
        async_op: Return a `Work` at once, instead of waiting until the call has completed.
        exclusive: Leave out this rank's own array. The first rank then gets the identity of `op`,
            such as 0 for a sum.

    Returns:
        A `Work` if `async_op` is true, and otherwise None.

    Raises:
        ValueError: The scan is exclusive, and `op` has no identity.
        MismatchError: The ranks' calls do not fit together. No array has changed.
        PeerFailedError: A rank of the group has died or left.
        DistTimeoutError: A rank did not make the call in time.

    Example:
        >>> offset = np.array(10)  # the length of this rank's part of a file
        >>> dist.scan(offset, exclusive=True)
        >>> assert offset == 10 * dist.get_rank()
    """
    return engine_of(group).scan(tensor, op, exclusive, async_op)


reduce_scatter_tensor = reduce_scatter_single
