"""A counter and a lock that the ranks of a group share."""

from __future__ import annotations

import operator
from typing import NoReturn

import numpy as np

from shm.core import Mutex, Word
from zmqdist.api.groups import Group, require_member
from zmqdist.api.shared_arrays import shared_memory
from zmqdist.base import clock
from zmqdist.base.units import Timeout, to_duration
from zmqdist.errors import DistTimeoutError, PeerFailedError
from zmqdist.process_group.failure_detector import FailureDetector

_CHECK_SECONDS = 0.02


class Counter:
    """An integer of 64 bits in shared memory, for handing out work. All ranks make it together.

    Args:
        value: Its first value, which must be the same on every rank.
        group: The group to use; the default group if None.

    Attributes:
        fetch_add: `fetch_add(n)` adds `n` in one atomic step, and returns the value before that.

    Raises:
        MismatchError: The ranks passed different values, or made different calls.
        DistBackendError: The group spans hosts.

    Example:
        >>> tickets = dist.Counter()
        >>> mine = tickets.fetch_add(1)
        >>> sorted(dist.all_gather_values(mine)), tickets.value  # on two ranks
        ([0, 1], 2)
    """

    def __init__(self, value: int = 0, group: Group = None) -> None:
        first = np.int64(operator.index(value)).tobytes()
        self._word = Word(shared_memory(require_member(group), f"Counter({value})", first))
        self.fetch_add = self._word.fetch_add

    @property
    def value(self) -> int:
        """The value at this moment."""
        return self._word.load()

    def __repr__(self) -> str:
        return f"<Counter at {self.value}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Counter cannot be pickled; all ranks make it together")


class Lock(Mutex):
    """A lock that one thread of one rank holds at a time. All ranks make it together.

    Use it in `with`. Those who wait for it sleep.

    Args:
        group: The group to use; the default group if None.

    Raises:
        MismatchError: The ranks made different calls.
        DistBackendError: The group spans hosts.

    Example:
        >>> lock, total = dist.Lock(), dist.shared_empty(1, int)
        >>> with lock:
        ...     total += 1
        >>> dist.barrier()
        >>> total  # on two ranks
        array([2])
    """

    _detector: FailureDetector

    def __new__(cls, group: Group = None) -> Lock:
        member = require_member(group)
        self = super().__new__(cls, shared_memory(member, "Lock()", bytes(8)), member.engine)
        self._detector = member.communicator.detector
        return self

    def acquire(self, blocking: bool = True, timeout: Timeout | None = None) -> bool:
        """Take the lock, waiting until it is free.

        Args:
            blocking: If false, do not wait.
            timeout: Seconds or a `timedelta` after which to return False. If None, the group's
                timeout applies.

        Returns:
            Whether the lock was taken.

        Raises:
            PeerFailedError: Its holder has died or left, so what it guards may be half changed.
            DistTimeoutError: The group's timeout passed.
            RuntimeError: This thread holds it already.
        """
        seconds = 0 if not blocking else None if timeout is None else to_duration(timeout)
        if self._is_mine:
            if seconds == 0:
                return False
            raise RuntimeError("this thread holds the lock already, so it would wait for itself")
        try:
            return self._take(0) or self._await(seconds)
        except BaseException:  # such as Ctrl-C, just after the lock was taken
            if self._is_mine:
                self.release()
            raise

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Lock cannot be pickled; all ranks make it together")

    def _await(self, seconds: float | None) -> bool:
        start, limit = clock.monotonic(), self._detector.seconds if seconds is None else seconds
        check_at = start + min(limit, _CHECK_SECONDS)
        while not self._take(check_at - clock.monotonic()):
            if (now := clock.monotonic()) >= check_at:
                check_at = min(now + _CHECK_SECONDS, start + limit)
                self._check_holder(now - start >= limit and seconds is None)
                if seconds is not None and now - start >= limit:
                    return False
        return True

    def _check_holder(self, is_late: bool) -> None:
        if (holder := self._holder) < 0:
            return
        detector = self._detector
        rank = detector.global_ranks[holder]
        if holder in detector.gone() and self._holder == holder:
            fate = detector.what_happened_to(rank)
            raise PeerFailedError(f"a lock of {detector.title}: {fate} while holding it", [rank])
        if is_late:
            problem = f"timed out after {detector.seconds:g} s: rank {rank} holds it"
            raise DistTimeoutError(f"a lock of {detector.title} {problem}", [rank])
