"""Waiting for several asynchronous operations at once."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable

from shm.requests import details
from zmqdist.base.units import Timeout, to_seconds
from zmqdist.process_group.communicator import Communicator
from zmqdist.process_group.work import Work

_SLICE_SECONDS = 0.001  # a thread can sleep on only one group at a time, so it goes round them


def wait_all(works: Iterable[Work], timeout: Timeout | None = None) -> None:
    """Wait until several asynchronous operations have all completed.

    Args:
        works: Their `Work` objects, from any groups.
        timeout: Seconds or a `timedelta`. If it runs out, the operations go on. If None, only their
            groups' timeouts apply.

    Raises:
        DistTimeoutError: The timeout passed.
        DistBackendError: That of the first operation that failed, once all have ended.

    Example:
        >>> other, inbox = 1 - dist.get_rank(), np.empty(2)
        >>> dist.wait_all([dist.irecv(inbox, other), dist.isend(np.ones(2), other)])  # on two ranks
        >>> inbox
        array([1., 1.])
    """
    works, seconds = _checked(works), math.inf if timeout is None else to_seconds(timeout)
    deadline = time.monotonic() + seconds
    for work in works:
        if not work._await(None if math.isinf(seconds) else deadline - time.monotonic()):
            raise work._hooks.detector.timeout(details(work), seconds)
    for work in works:
        work.wait()


def wait_any(works: Iterable[Work], timeout: Timeout | None = None) -> int:
    """Wait until one of several asynchronous operations has completed.

    Remove that one from the list before you call this again, or it will be found again.

    Args:
        works: Their `Work` objects, from any groups.
        timeout: Seconds or a `timedelta`. If it runs out, the operations go on. If None, only their
            groups' timeouts apply.

    Returns:
        The index of the first one that has completed.

    Raises:
        DistTimeoutError: The timeout passed.
        DistBackendError: That operation failed. Each work's `exception()` says whether it has.
    """
    works, seconds = _checked(works), math.inf if timeout is None else to_seconds(timeout)
    if not works:
        raise ValueError("wait_any needs at least one Work")
    by_group: dict[Communicator, list[Work]] = {}
    for work in works:
        by_group.setdefault(work._hooks, []).append(work)
    if len(by_group) == 1:
        ((communicator, _),) = by_group.items()
        communicator.engine.await_any(tuple(works), None if math.isinf(seconds) else seconds)
    else:
        _await_any_group(by_group, seconds)
    for index, work in enumerate(works):
        if work.is_completed():
            work.wait()
            return index
    raise works[0]._hooks.detector.timeout(details(works[0]), seconds)


def _await_any_group(by_group: dict[Communicator, list[Work]], seconds: float) -> None:
    start = time.monotonic()
    while (waited := time.monotonic() - start) < seconds:
        for communicator, works in by_group.items():
            if math.isinf(seconds):
                communicator.detector.report_long_wait(works[0], waited)
                if waited >= communicator.detector.seconds:
                    communicator.detector.expire(works[0])
            if communicator.engine.await_any(tuple(works), _SLICE_SECONDS / len(by_group)):
                return


def _checked(works: Iterable[Work]) -> list[Work]:
    listed = list(works)
    for work in listed:
        if not isinstance(work, Work):
            raise TypeError(
                f"expected Work objects, as from isend or async_op=True, not {type(work).__name__}"
            )
    return listed
