"""Our `Work`, as torch wants to see it."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch
import torch.distributed

from zmqdist.collectives.work import Work
from zmqdist.futures import Future


class TorchWork(torch.distributed.Work):
    """With no `work`, the operation is done already."""

    def __init__(self, work: Work | None, results: list[torch.Tensor]) -> None:
        super().__init__()
        self._work, self._results = work, results

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        return self._work.wait(timeout or None) if self._work else True

    def is_completed(self) -> bool:
        return not self._work or self._work.is_completed()

    def is_success(self) -> bool:
        return not self._work or self._work.is_success()

    def exception(self) -> BaseException | None:
        return self._work.exception() if self._work else None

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
        if not self._work:
            future.set_result(self._results)
            return future

        def complete(done: Future[Any]) -> None:
            try:
                done.value()
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(self._results)

        # C++ takes the exception of `set_exception` for a value, and crashes. It does understand
        # a callback that raises, though it keeps only the text.
        checked = future.then(lambda done: done.value())
        self._work.get_future().add_done_callback(complete)
        if torch._C._current_graph_task_id() != -1:
            # DDP waits at the end of the backward pass. Going first keeps the error's own type.
            engine: Any = torch.autograd.Variable._execution_engine
            engine.queue_callback(self.wait)
        return checked
