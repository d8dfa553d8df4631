"""What an asynchronous call returns."""

import math
from collections.abc import Callable
from typing import Any

from zmqdist.futures import Future
from zmqdist.units import Timeout, to_seconds


class Work:
    """An operation under way. Leave its arrays alone until it has completed::

    work = dist.all_reduce(gradients, async_op=True)
    compute_something_else()
    work.wait()
    """

    def __init__(self, future: Future[list[Any]], overdue: Callable[[float], Exception]) -> None:
        self._future = future
        self._overdue = overdue

    def wait(self, timeout: Timeout | None = None) -> bool:
        """Raise the operation's error, if any. It goes on even if `timeout` runs out."""
        seconds = math.inf if timeout is None else to_seconds(timeout)
        if not self._await(None if math.isinf(seconds) else seconds):
            raise self._overdue(seconds)
        self._future.value()
        return True

    def is_completed(self) -> bool:
        """True once it has succeeded or failed."""
        return self._future.done()

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def exception(self) -> BaseException | None:
        return self._future._error

    def result(self) -> list[Any]:
        """Wait, then return the arrays that were written."""
        self.wait()
        return self._future.value()

    def get_future(self) -> Future[list[Any]]:
        """A future for `result`.

        A callback may start collectives. Attach it before the group's next call, so that they take
        the same place in the order on every rank.
        """
        return self._future

    def source_rank(self) -> int:
        """The group rank that a completed receive came from."""
        raise ValueError("only a receive has a source rank")

    def _source_rank(self) -> int:
        return self.source_rank()

    def _await(self, seconds: float | None) -> bool:
        return self._future._await(seconds)
