"""The collectives on arrays, with torch's names and argument order.

Each function hands its arguments to the group's engine, which checks them. Every rank of the group
must make the same calls in the same order. The examples in the docstrings are for two ranks.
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
    engine = default.engine if group is None else engine_of(group)
    return engine.barrier(async_op, None if timeout is None else to_seconds(timeout))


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
    engine = default.engine if group is None else engine_of(group)
    return engine.broadcast(tensor, src, group_src, async_op)


def all_reduce(
    tensor: Any, op: ReduceOp = ReduceOp.SUM, group: Group = None, async_op: bool = False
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
    engine = default.engine if group is None else engine_of(group)
    return engine.reduce(tensor, op, dst, group_dst, async_op)


def all_gather(
    tensor_list: Sequence[Any], tensor: Any, group: Group = None, async_op: bool = False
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
    engine = default.engine if group is None else engine_of(group)
    return engine.all_gather(tensor_list, tensor, async_op)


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
    engine = default.engine if group is None else engine_of(group)
    return engine.reduce_scatter(output, input_list, op, async_op)


def reduce_scatter_single(
    output: Any,
    input: Any,
    op: ReduceOp = ReduceOp.SUM,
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
    engine = default.engine if group is None else engine_of(group)
    return engine.reduce_scatter_single(output, input, op, async_op)


def all_to_all(
    output_tensor_list: Sequence[Any],
    input_tensor_list: Sequence[Any],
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
    engine = default.engine if group is None else engine_of(group)
    return engine.all_to_all_single(output, input, output_split_sizes, input_split_sizes, async_op)


all_gather_into_tensor = all_gather_single
reduce_scatter_tensor = reduce_scatter_single
