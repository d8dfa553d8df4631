"""Waits for descriptors, and stays awake for a moment while messages come in quick succession.

Waking a sleeping core costs more than serving a small request does. So after a short wait, the next
one begins by polling, and yields the core between polls so that ZeroMQ's own threads can run.
"""

import os
from collections.abc import Callable

from zmqdist.base import clock

_SHORT_SECONDS = 0.001
_SLOW_YIELD_SECONDS = 0.0016
_LEAST_PAUSE, _LONGEST_PAUSE = 0.002, 0.5
_CALM_SECONDS = 0.02

Events = list[tuple[int, int]]


class Waiter:
    """For one thread at a time. `poll(seconds)` returns the events that come within that time."""

    def __init__(self, poll: Callable[[float], Events]) -> None:
        self._poll = poll
        self._last_was_short = False
        self._pause = self._paused_until = 0.0

    def wait(self, seconds: float) -> Events:
        """As `poll`. The time spent awake comes on top of `seconds`."""
        if not seconds:
            return self._poll(0)
        start = clock.monotonic()
        stays_awake = self._last_was_short and start >= self._paused_until
        events = (stays_awake and self._poll_and_yield(start)) or self._poll(seconds)
        self._last_was_short = bool(events) and clock.monotonic() - start < _SHORT_SECONDS
        return events

    def _poll_and_yield(self, start: float) -> Events:
        now, events = start, Events()
        while not events and now < start + _SHORT_SECONDS:
            os.sched_yield()
            events, now = self._poll(0), clock.monotonic()
        if now - start > _SLOW_YIELD_SECONDS:
            self._back_off(start, now)
        return events

    def _back_off(self, start: float, now: float) -> None:
        """A busy process keeps the core for its whole turn, and a busy thread keeps the GIL. A
        thread that has slept gets the core sooner, so this one only sleeps for a while."""
        is_still_busy = start < self._paused_until + _CALM_SECONDS
        self._pause = min(4 * self._pause, _LONGEST_PAUSE) if is_still_busy else _LEAST_PAUSE
        self._paused_until = now + self._pause
