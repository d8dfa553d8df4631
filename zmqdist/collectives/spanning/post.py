"""Sends and receives through gloo, which checks neither their dtype nor their size."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from zmqdist.collectives.matching import Transfer
from zmqdist.collectives.spanning import gloo
from zmqdist.collectives.watch import Watch
from zmqdist.collectives.work import Work
from zmqdist.errors import DistBackendError, DistTimeoutError
from zmqdist.tensors import bytes_of, contiguous

_TAGS = 2**30  # gloo has twice as many; the upper half stands for our own, which are negative


class GlooPost:
    def __init__(self, everyone: gloo.Gloo, watch: Watch) -> None:
        self._gloo, self._watch = everyone, watch

    def start(self, transfer: Transfer) -> Work:
        """gloo cannot be asked whether a transfer is done, so a thread waits for each."""
        finish = self._begin(transfer)
        threading.Thread(target=transfer.future._run, args=(finish,), daemon=True).start()
        return _GlooWork(transfer, self._watch.title)

    def run(self, transfer: Transfer) -> None:
        self._begin(transfer)()

    def _begin(self, transfer: Transfer) -> Callable[[], list[Any]]:
        if transfer.tag >= _TAGS:
            raise ValueError(f"between hosts a tag must be below {_TAGS}, not {transfer.tag}")
        steps = self._send(transfer) if transfer.operation == "send" else self._receive(transfer)
        started = functools.partial(self._step, transfer, steps)
        try:
            self._watch.raise_if_failed()
            started()
        except DistBackendError as error:
            transfer.error = error
        return started

    def _step(self, transfer: Transfer, steps: Any) -> list[Any]:
        """The first step posts the transfer, and the second waits for it."""
        if transfer.error:
            raise transfer.error
        try:
            next(steps, None)
        except gloo.GlooError as error:
            what = f"{transfer.operation} on {self._watch.title}"
            raise DistBackendError(f"{what} failed in gloo: {error}") from None
        return transfer.results

    def _send(self, send: Transfer) -> Any:
        assert send.array is not None and send.peer is not None
        parts = [bytes_of(contiguous(send.array))]
        if send.tag < 0:  # an object, whose receiver does not know the size
            parts.insert(0, bytes_of(np.array([len(parts[0])], np.uint64)))
        works = [self._gloo.send(part, send.peer, _gloo_tag(send.tag)) for part in parts]
        yield
        for work in works:
            gloo.wait(work)

    def _receive(self, receive: Transfer) -> Any:
        tag = _gloo_tag(receive.tag)
        target = np.zeros(1, np.uint64) if receive.array is None else contiguous(receive.array)
        work = self._gloo.receive(bytes_of(target), receive.peer, tag)
        yield
        gloo.wait(work)
        receive.peer = work._source_rank() if receive.peer is None else receive.peer
        if receive.array is None:
            receive.results = [np.empty(int(target[0]), np.uint8)]
            gloo.wait(self._gloo.receive(receive.results[0], receive.peer, tag))
        elif target is not receive.array:
            receive.array[...] = target


def _gloo_tag(tag: int) -> int:
    return tag if tag >= 0 else _TAGS + tag % _TAGS


class _GlooWork(Work):
    def __init__(self, transfer: Transfer, title: str) -> None:
        what = f"{transfer.operation} on {title}"
        super().__init__(
            transfer.future, lambda s: DistTimeoutError(f"{what} timed out after {s:g} s")
        )
        self._transfer = transfer

    def source_rank(self) -> int:
        return self._transfer.source()
