"""Runs the callbacks of a work's torch future as callbacks of our own future.

They may then start collectives under the same rules; see process_group/callbacks.py.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from zmqdist.base.futures import Future, run_postponed_callbacks
from zmqdist.private.pybind11 import StandIn


class OrderedFuture(StandIn):
    """Stands in for `future`, which is torch's, and is done by the time that `leader` is.

    It cannot be a subclass: only a future that torch's C++ has made can hold an error that C++
    understands.
    """

    def __init__(self, leader: Future[Any], future: Any) -> None:
        self._leader, self._future = leader, future

    def then(self, callback: Callable[[Any], object]) -> OrderedFuture:
        gate: Any = torch.futures.Future()
        chained = gate.then(lambda _: callback(self))
        return OrderedFuture(self._leader.then(lambda _: gate.set_result(None)), chained)

    def add_done_callback(self, callback: Callable[[Any], object]) -> None:
        self._leader.add_done_callback(lambda _: callback(self))

    def wait(self) -> Any:
        run_postponed_callbacks()
        return self._future.wait()

    def _original(self) -> Any:
        return self._future

    def __getattr__(self, name: str) -> Any:
        return getattr(self._future, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for `isinstance`
        return type(self._future)
