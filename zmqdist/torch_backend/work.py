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
    """It is complete when all the `works` are, and then `tensors` hold the results."""

    def __init__(self, works: Sequence[Work], tensors: list[torch.Tensor]) -> None:
        _initialize(self)
        self.works, self.tensors = works, tensors

    def wait(self, timeout: timedelta | None = None) -> bool:
        for work in self.works:
            work.wait(timeout or None)
        return True

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self.works)

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def exception(self) -> BaseException | None:
        return next(filter(None, (work.exception() for work in self.works)), None)

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self.tensors

    def source_rank(self) -> int:
        if len(self.works) != 1:
            raise ValueError("only a receive has a source rank")
        return self.works[0].source_rank()

    _source_rank = source_rank

    def get_future(self) -> Any:
        future: Any = torch.futures.Future()
        if self.is_success():
            future.set_result(self.tensors)
            return future

        def complete(_: object) -> None:
            try:
                self.wait()
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(self.tensors)

        # C++ takes the exception of `set_exception` for a value, and crashes. It does understand
        # a callback that raises, though it keeps only the text.
        checked = future.then(lambda done: done.value())
        last = self.works[-1]
        if details(last).hooks.is_background_thread():
            # Waiting for torch's future would block the one thread that can complete it.
            last._await(None)
        last.get_future().add_done_callback(complete)
        if torch._C._current_graph_task_id() != -1:
            # DDP waits for this future at the end of the backward pass, and turns any error into a
            # RuntimeError. Waiting just before it does raises the error with its own type.
            engine: Any = torch.autograd.Variable._execution_engine
            engine.queue_callback(self.wait)
        return checked


class _Done(TorchWork):
    def wait(self, timeout: timedelta | None = None) -> bool:
        return True


DONE = _Done((), [])
"""A blocking call returns this. torch only waits for it, so one object serves every call."""
