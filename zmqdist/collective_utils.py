"""Run a step on one rank or on all, and share its result or its failure with everybody."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from zmqdist.api.groups import Group, find
from zmqdist.api.objects import all_gather_object
from zmqdist.errors import DistBackendError, MismatchError, RanksError
from zmqdist.process_group import object_exchange
from zmqdist.process_group.member import Member

__all__ = ["all_gather", "all_gather_object_enforce_type", "broadcast"]


class _Outcome(NamedTuple):
    stage: str | None
    value: Any = None
    problem: str | None = None


def broadcast(
    data_or_fn: Any,
    *,
    success: bool = True,
    stage_name: str | None = None,
    rank: int = 0,
    pg: Group = None,
) -> Any:
    """Run a step on one rank, and give its result, or its failure, to every rank.

    Args:
        data_or_fn: A value, or a function without arguments that makes it. Only `rank` uses it.
        success: Pass False, with None as the value, to report a failure.
        stage_name: A name for the step, which errors mention. It must be the same on every rank.
        rank: The group rank that runs the step.
        pg: The group to use. With None nothing is sent, and the step runs in this process alone.

    Returns:
        A copy of the value, or None if this rank is not in the group.

    Raises:
        RuntimeError: The step failed, or the ranks are in different stages. Every rank raises this.

    Example:
        >>> dist.collective_utils.broadcast(lambda: "made once", pg=dist.group.WORLD)
        'made once'
    """
    if not success and data_or_fn is not None:
        raise ValueError("with success=False there is no value to send, so pass None")
    member = None if pg is None else find(pg)
    if pg is not None and member is None:
        return None
    if member and not 0 <= rank < member.size:
        raise ValueError(f"rank={rank} is not a rank of a group of {member.size}")
    outcome, error = _Outcome(stage_name), None
    if member is None or member.rank == rank:
        outcome, error = _run(data_or_fn, stage_name)
        outcome = outcome if success else _Outcome(stage_name, problem="it passed success=False")
    return _share(outcome, error, member, f"broadcast(rank={rank})")[rank if member else 0].value


def all_gather(data_or_fn: Any, stage_name: str | None = None, pg: Group = None) -> list[Any]:
    """Run a step on every rank, and give all the results, or any failure, to every rank.

    Args:
        data_or_fn: A value, or a function without arguments that makes it.
        stage_name: A name for the step, which errors mention. It must be the same on every rank.
        pg: The group to use. With None nothing is sent, and the step runs in this process alone.

    Returns:
        The values in group order, or an empty list if this rank is not in the group.

    Raises:
        RuntimeError: The step failed on some rank, or the ranks are in different stages.
    """
    member = None if pg is None else find(pg)
    if pg is not None and member is None:
        return []
    return [
        outcome.value for outcome in _share(*_run(data_or_fn, stage_name), member, "all_gather")
    ]


def all_gather_object_enforce_type(
    pg: Group,
    object_list: list[Any],
    obj: Any,
    type_checker: Callable[[Any, Any], bool] = lambda first, other: type(first) is type(other),
) -> None:
    """Gather objects as `all_gather_object` does, and check that their types agree.

    Args:
        pg: The group to use; the default group if None.
        object_list: A list with an entry for each rank, which are replaced.
        obj: This rank's object.
        type_checker: It is given the first object and each other one, and says whether they agree.

    Raises:
        TypeError: An object does not agree with the first. Every rank raises this.
    """
    all_gather_object(object_list, obj, group=pg)
    for index, other in enumerate(object_list[1:], start=1):
        if not type_checker(object_list[0], other):
            raise TypeError(
                f"the object at index {index} is {type(other)}, "
                f"but the first is {type(object_list[0])}"
            )


def _run(data_or_fn: Any, stage: str | None) -> tuple[_Outcome, Exception | None]:
    try:
        return _Outcome(stage, data_or_fn() if callable(data_or_fn) else data_or_fn), None
    except Exception as error:
        return _Outcome(stage, problem=f"{type(error).__name__}: {error}"), error


def _share(
    outcome: _Outcome, error: Exception | None, member: Member | None, operation: str
) -> list[_Outcome]:
    """Every rank sends its stage name, so that all of them see when those differ."""
    stage = "" if outcome.stage is None else f" in stage {outcome.stage!r}"
    try:
        outcomes = (
            [outcome]
            if member is None
            else [*object_exchange.all_gather(member, operation, outcome)]
        )
    except (RanksError, MismatchError):
        raise
    except DistBackendError as failure:
        raise DistBackendError(f"{failure}{stage}") from failure

    names = [0] if member is None else member.global_ranks
    labels = [f"rank {i}" + f" (global rank {name})" * (i != name) for i, name in enumerate(names)]
    ranks = list(zip(labels, outcomes, strict=True))
    problems = [f"{who} failed{stage}: {o.problem}" for who, o in ranks if o.problem is not None]
    if len({other.stage for other in outcomes}) > 1:
        problems.insert(0, ", ".join(f"{who} is in stage {o.stage!r}" for who, o in ranks))
    if problems:
        raise RuntimeError("; ".join(problems)) from error
    return outcomes
