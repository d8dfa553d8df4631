"""Our `Work`, as torch wants to see it."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed

from shm.requests import details
from zmqdist.process_group.work import Work

_initialize: Any = torch.distributed.Work.__init__


class TorchWork(torch.distributed.Work):
    """With no `work`, the operation is done already. `earlier` work is a part of it too."""

    def __init__(
        self, work: Work | None, results: list[torch.Tensor], earlier: Sequence[Work] = ()
    ) -> None:
        _initialize(self)
        self._work, self._results, self._earlier = work, results, earlier

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._work is not None:
            self._work.wait(timeout or None)
            for work in self._earlier:
                work.wait()
        return True

    def is_completed(self) -> bool:
        return not self._work or self._work.is_completed()

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def exception(self) -> BaseException | None:
        errors = (work.exception() for work in (*self._earlier, self._work) if work)
        return next(filter(None, errors), None)

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._results

    def source_rank(self) -> int:
        if not self._work:
            raise ValueError("only a receive has a source rank")
        return self._work.source_rank()

    _source_rank = source_rank

    def get_future(self) -> Any:
        future: Any = torch.futures.Future()
        if not self._work or self.is_success():
            future.set_result(self._results)
            return future

        def complete(_: object) -> None:
            try:
                self.wait()
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(self._results)

        # C++ takes the exception of `set_exception` for a value, and crashes. It does understand
        # a callback that raises, though it keeps only the text.
        checked = future.then(lambda done: done.value())
        if details(self._work).hooks.is_background_thread():
            # Waiting for torch's future would block the one thread that can complete it.
            self._work._await(None)
        self._work.get_future().add_done_callback(complete)
        if torch._C._current_graph_task_id() != -1:
            # DDP waits for this future at the end of the backward pass, and turns any error into a
            # RuntimeError. Waiting just before it does raises the error with its own type.
            engine: Any = torch.autograd.Variable._execution_engine
            engine.queue_callback(self.wait)
        return checked


_DONE = TorchWork(None, [])


def as_torch_work(
    work: Work | None, results: list[torch.Tensor], earlier: Sequence[Work] = ()
) -> TorchWork:
    """A blocking call has no `work`. torch only waits for what it returns, so one object serves."""
    return _DONE if work is None else TorchWork(work, results, earlier)
