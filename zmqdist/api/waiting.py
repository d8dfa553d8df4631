"""Waiting for several asynchronous operations at once."""

from __future__ import annotations

import math
from collections.abc import Iterable

from shm.core import await_any
from shm.requests import details
from zmqdist.base import clock
from zmqdist.base.units import Timeout, to_seconds
from zmqdist.process_group.communicator import Communicator
from zmqdist.process_group.work import Work

_LATE, _SEVERAL_GROUPS = -1, -2
_FEW = 32
_LOOK_SECONDS = 2e-8  # about the time that it takes to see whether one work is done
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
    deadline = clock.monotonic() + seconds
    for work in works:
        if not work._await(None if math.isinf(seconds) else deadline - clock.monotonic()):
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
    listed = works if type(works) is list else list(works)
    seconds = math.inf if timeout is None else to_seconds(timeout)
    if not listed:
        raise ValueError("wait_any needs at least one Work")
    # They usually complete in order, so wait for the first few before looking at more.
    index, count = _LATE, _FEW
    while index < 0 and count < len(listed):
        first, count = listed[:count], 8 * count
        index = await_any(first, min(seconds, count * _LOOK_SECONDS))
    if index < 0:
        index = await_any(first := listed[:], seconds)
    if index == _SEVERAL_GROUPS:
        index = _await_any_group(first, seconds)
    if index < 0:
        raise first[0]._hooks.detector.timeout(details(first[0]), seconds)
    first[index].wait()
    return index


def _await_any_group(works: list[Work], seconds: float) -> int:
    by_group: dict[Communicator, list[Work]] = {}
    for work in works:
        by_group.setdefault(work._hooks, []).append(work)
    start = clock.monotonic()
    while (waited := clock.monotonic() - start) < seconds:
        for communicator, own in by_group.items():
            if math.isinf(seconds):
                communicator.detector.report_long_wait(own[0], waited)
                if waited >= communicator.detector.seconds:
                    communicator.detector.expire(own[0])
            if await_any(own, _SLICE_SECONDS / len(by_group)) >= 0:
                return await_any(works, 0)
    return _LATE


def _checked(works: Iterable[Work]) -> list[Work]:
    listed = list(works)
    for work in listed:
        if not isinstance(work, Work):
            raise TypeError(
                f"expected Work objects, as from isend or async_op=True, not {type(work).__name__}"
            )
    return listed
