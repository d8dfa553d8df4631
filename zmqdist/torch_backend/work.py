"""Our `Work`, as torch wants to see it."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed

from shm.requests import details
from zmqdist.private.torch import after_backward_pass, is_called_from_cpp, tensor_list_future
from zmqdist.process_group.work import Work
from zmqdist.torch_backend.futures import OrderedFuture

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
        finish_buckets_after_this_pass()
        # DDP's built-in `FP16_COMPRESS` hook needs a future of a C++ list, which Python can make
        # only once the result is there.
        is_half = len(self.tensors) == 1 and self.tensors[0].dtype is torch.float16
        if is_half and is_called_from_cpp("get_future"):
            for work in self.works:
                work._await(None)
            if self.is_success():
                return tensor_list_future(self.tensors)
        future: Any = torch.futures.Future()
        if self.is_success():
            future.set_result(self.tensors)
            if not self.works:
                return future
            return OrderedFuture(self.works[-1].get_future(), future.then(_value_of))

        def complete(_: object) -> None:
            try:
                self.wait()
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(self.tensors)

        # C++ takes the exception of `set_exception` for a value, and crashes. It does understand
        # a callback that raises, though it keeps only the text.
        checked = future.then(_value_of)
        last = self.works[-1]
        if details(last).hooks.is_background_thread():
            # Waiting for torch's future would block the one thread that can complete it.
            last._await(None)
        ordered = OrderedFuture(last.get_future().then(complete), checked)
        # DDP waits for this future at the end of the backward pass, and turns any error into a
        # RuntimeError. Waiting just before it does raises the error with its own type.
        after_backward_pass(self.wait)
        return ordered


class _ThisThread(threading.local):
    buckets: tuple[tuple[BucketWork, Any], ...] = ()
    """Those whose futures are pending, in order."""


_this_thread = _ThisThread()


class BucketWork(TorchWork):
    """For DDP's own C++, which needs the result only once a backward pass has ended.

    The thread of that pass completes the future, so no other thread has to be woken for it.
    """

    def get_future(self) -> Any:
        future: Any = torch.futures.Future()
        _this_thread.buckets += ((self, future),)
        finish_buckets_after_this_pass()
        return future


def finish_buckets_after_this_pass() -> None:
    """DDP waits at the end of the pass that has its last bucket, whatever kind that is. With
    reentrant checkpoints, that may lie inside the pass that had the earlier ones."""
    if _this_thread.buckets:
        after_backward_pass(_finish_buckets)


def _finish_buckets() -> None:
    buckets, _this_thread.buckets = _this_thread.buckets, ()
    for work, future in buckets:
        work.wait()
        future.set_result(work.tensors)


def _value_of(future: Any) -> Any:
    return future.value()


class _Done(TorchWork):
    def wait(self, timeout: timedelta | None = None) -> bool:
        return True


DONE = _Done((), [])
"""A blocking call returns this. torch only waits for it, so one object serves every call."""
