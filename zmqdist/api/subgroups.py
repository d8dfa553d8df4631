"""The functions that form groups of some of the default group's ranks."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

from zmqdist.api.backends import check_backend
from zmqdist.api.groups import Group, GroupMember, default, require_member
from zmqdist.base.units import Timeout
from zmqdist.process_group.group import ProcessGroup, public_group
from zmqdist.process_group.member import Member
from zmqdist.process_group.options import Options, resolve_options
from zmqdist.rendezvous.init_method import RendezvousParams


def new_group(
    ranks: Iterable[int] | None = None,
    timeout: Timeout | None = None,
    backend: str | None = None,
    pg_options: Options | None = None,
    use_local_synchronization: bool = False,
    group_desc: str | None = None,
    device_id: object = None,
    sort_ranks: bool = True,
) -> Any:
    """Form a group of some of the ranks, to pass to the collectives as `group=`.

    The members must all call this, and wait for each other. The other ranks may call it too, and do
    not wait.

    Args:
        ranks: The members' global ranks; all ranks if None.
        timeout: Seconds or a `timedelta`; the default group's timeout if None.
        backend: None, "zmqdist" or "gloo". All three mean the same.
        pg_options: A `ProcessGroup.Options`; the default group's settings if None.
        use_local_synchronization: Ignored, since only the members ever wait.
        group_desc: The group's name in errors.
        device_id: Ignored; accepted for programs written for torch.
        sort_ranks: If false, the members are numbered in the order given.

    Returns:
        A `ProcessGroup` on the members, and `GroupMember.NON_GROUP_MEMBER` on the others.

    Raises:
        ValueError: A rank is repeated, or does not exist.
        PeerFailedError: A rank of the group has died or left.
        DistTimeoutError: A rank did not make the call in time.

    Example:
        >>> alone = dist.new_group([dist.get_rank()])
        >>> dist.get_world_size(alone)
        1
    """
    del use_local_synchronization, device_id  # always local, always the CPU
    world = require_member(None)
    listed = world.global_ranks if ranks is None else ranks
    members = tuple(map(operator.index, islice(listed, world.size + 1)))  # more cannot be right
    members = tuple(sorted(members)) if sort_ranks else members
    if len(set(members)) != len(members) or not set(members) <= set(world.global_ranks):
        raise ValueError(f"ranks must be distinct and below {world.size}, not {list(members)}")
    backend = check_backend(backend, world.backend)
    inherited = (
        world.options.threshold if getattr(pg_options, "shm_threshold", None) is None else None
    )
    options = resolve_options(pg_options or world.options, timeout, inherited)
    default.groups_made += 1
    if world.rank not in members:
        return GroupMember.NON_GROUP_MEMBER

    world.communicator.raise_if_forked()
    job = world.job
    params = RendezvousParams(job.store, members.index(world.rank), len(members))
    topic = f"new_group/{job.token}/{','.join(map(str, members))}"
    name = group_desc or str(default.groups_made)
    subgroup = Member(params, members, options, name=name, topic=topic, job=job, backend=backend)
    default.subgroups.append(subgroup)
    return public_group(subgroup)


def new_subgroups(
    group_size: int | None = None,
    group: Group = None,
    timeout: Timeout | None = None,
    backend: str | None = None,
    pg_options: Options | None = None,
    group_desc: str | None = None,
) -> tuple[Any, list[Any]]:
    """Split a group into subgroups of consecutive ranks. Every rank of it calls this.

    Args:
        group_size: The number of ranks in each subgroup. It must divide the group's size.
        group: The group to split; the default group if None.
        timeout: Seconds or a `timedelta`; the default group's timeout if None.
        backend: None, "zmqdist" or "gloo". All three mean the same.
        pg_options: A `ProcessGroup.Options`; the default group's settings if None.
        group_desc: The group's name in errors.

    Returns:
        This rank's subgroup, and the list of what `new_group` returned for each subgroup.

    Raises:
        ValueError: `group_size` is missing, or does not divide the group's size.
    """
    members = require_member(group).global_ranks
    if group_size is None or group_size < 1 or len(members) % group_size:
        raise ValueError(f"group_size must divide the {len(members)} ranks, but is {group_size}")
    subgroups = [
        new_group(
            members[start : start + group_size], timeout, backend, pg_options, False, group_desc
        )
        for start in range(0, len(members), group_size)
    ]
    return _own(subgroups), subgroups


def new_subgroups_by_enumeration(
    ranks_per_subgroup_list: Sequence[Sequence[int]],
    timeout: Timeout | None = None,
    backend: str | None = None,
    pg_options: Options | None = None,
    group_desc: str | None = None,
) -> tuple[ProcessGroup | None, list[Any]]:
    """Form several subgroups of the default group, which have no rank in common.

    Args:
        ranks_per_subgroup_list: A list of global ranks for each subgroup.
        timeout: Seconds or a `timedelta`; the parent group's timeout if None.
        backend: None, "zmqdist" or "gloo". All three mean the same.
        pg_options: A `ProcessGroup.Options`; the parent group's settings if None.
        group_desc: The group's name in errors.

    Returns:
        This rank's subgroup or None, and the list of what `new_group` returned for each subgroup.

    Raises:
        ValueError: A rank is repeated or does not exist, or a list is empty.
        PeerFailedError: A rank of the group has died or left.
        DistTimeoutError: A rank did not make the call in time.
    """
    lists = _disjoint(ranks_per_subgroup_list, "ranks_per_subgroup_list", require_member(None).size)
    subgroups = [
        new_group(ranks, timeout, backend, pg_options, False, group_desc) for ranks in lists
    ]
    return _own(subgroups), subgroups


def split_group(
    parent_pg: Group = None,
    split_ranks: Sequence[Sequence[int]] | None = None,
    timeout: Timeout | None = None,
    pg_options: Options | None = None,
    group_desc: str | None = None,
    backend: str | None = None,
) -> ProcessGroup | None:
    """Split a group into subgroups that have no rank in common. Every rank of it calls this.

    Args:
        parent_pg: The group to split; the default group if None.
        split_ranks: A list of ranks for each subgroup, counted within the parent. A subgroup
            keeps the parent's order.
        timeout: Seconds or a `timedelta`; the parent group's timeout if None.
        pg_options: A `ProcessGroup.Options`; the parent group's settings if None.
        group_desc: The group's name in errors.
        backend: None, "zmqdist" or "gloo". All three mean the same.

    Returns:
        This rank's subgroup, or None if it is in none.

    Raises:
        ValueError: A rank is repeated or does not exist, or a list is empty.
        PeerFailedError: A rank of the group has died or left.
        DistTimeoutError: A rank did not make the call in time.

    Example:
        >>> alone = dist.split_group(split_ranks=[[0], [1]])  # on two ranks
        >>> dist.get_process_group_ranks(alone) == [dist.get_rank()]
        True
    """
    parent = require_member(parent_pg)
    options, subgroups = pg_options or parent.options, []
    for ranks in _disjoint(split_ranks, "split_ranks", parent.size):
        members = [parent.global_ranks[rank] for rank in sorted(ranks)]
        subgroups.append(
            new_group(members, timeout, backend, options, group_desc=group_desc, sort_ranks=False)
        )
    return _own(subgroups)


def _own(subgroups: list[Any]) -> ProcessGroup | None:
    return next((each for each in subgroups if isinstance(each, ProcessGroup)), None)


def _disjoint(lists: Any, what: str, size: int) -> list[list[int]]:
    try:
        checked = [[operator.index(rank) for rank in ranks] for ranks in lists or ()]
    except TypeError:
        raise TypeError(f"{what} must be a list of lists of ranks, not {lists!r}") from None
    ranks = [rank for each in checked for rank in each]
    if not checked or not all(checked):
        raise ValueError(f"{what} must list at least one subgroup, and none that is empty")
    if len(set(ranks)) != len(ranks) or not all(0 <= rank < size for rank in ranks):
        raise ValueError(f"{what} must hold distinct ranks below {size}, not {checked}")
    return checked
