"""Run a step on one rank or on all, and share its result or its failure with everybody."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from zmqdist.api.groups import Group, find
from zmqdist.api.objects import all_gather_object
from zmqdist.errors import DistBackendError, MismatchError, RanksError
from zmqdist.process_group import object_exchange
from zmqdist.process_group.group import ProcessGroup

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
    """The value from group rank `rank`, where a callable runs once: `broadcast(make_id, pg=pg)`.

    If it raises, or that rank passes `success=False`, every rank raises `RuntimeError`. With
    `pg=None` nothing is sent.
    """
    if not success and data_or_fn is not None:
        raise ValueError("with success=False there is no value to send, so pass None")
    group = None if pg is None else find(pg)
    if pg is not None and group is None:
        return None
    if group and not 0 <= rank < group.size():
        raise ValueError(f"rank={rank} is not a rank of a group of {group.size()}")
    outcome, error = _Outcome(stage_name), None
    if group is None or group.rank() == rank:
        outcome, error = _run(data_or_fn, stage_name)
        outcome = outcome if success else _Outcome(stage_name, problem="it passed success=False")
    return _share(outcome, error, group, f"broadcast(rank={rank})")[rank if group else 0].value


def all_gather(data_or_fn: Any, stage_name: str | None = None, pg: Group = None) -> list[Any]:
    """Every rank's value in rank order; a callable runs once on each. Failures raise on all."""
    group = None if pg is None else find(pg)
    if pg is not None and group is None:
        return []
    return [outcome.value for outcome in _share(*_run(data_or_fn, stage_name), group, "all_gather")]


def all_gather_object_enforce_type(
    pg: Group,
    object_list: list[Any],
    obj: Any,
    type_checker: Callable[[Any, Any], bool] = lambda first, other: type(first) is type(other),
) -> None:
    """`all_gather_object`, then `TypeError` on every rank unless each entry goes with the first."""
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
    outcome: _Outcome, error: Exception | None, group: ProcessGroup | None, operation: str
) -> list[_Outcome]:
    """Every rank sends its stage name, so that all of them see when those differ."""
    stage = "" if outcome.stage is None else f" in stage {outcome.stage!r}"
    try:
        outcomes = (
            [outcome] if group is None else object_exchange.all_gather(group, operation, outcome)
        )
    except (RanksError, MismatchError):
        raise
    except DistBackendError as failure:
        raise DistBackendError(f"{failure}{stage}") from failure

    names = [0] if group is None else group._global_ranks
    labels = [f"rank {i}" + f" (global rank {name})" * (i != name) for i, name in enumerate(names)]
    ranks = list(zip(labels, outcomes, strict=True))
    problems = [f"{who} failed{stage}: {o.problem}" for who, o in ranks if o.problem is not None]
    if len({other.stage for other in outcomes}) > 1:
        problems.insert(0, ", ".join(f"{who} is in stage {o.stage!r}" for who, o in ranks))
    if problems:
        raise RuntimeError("; ".join(problems)) from error
    return outcomes
