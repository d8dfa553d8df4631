"""In a worker: runs the batches that the caller sends, and writes their outcomes to a journal."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import select
import socket
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from shm.core import Journal
from shm.pool import Borrower, Lender, Loan
from zmqdist.base import clock
from zmqdist.futures import messages, outcomes
from zmqdist.futures.messages import EACH_TASK, ONE, Order, Pickled
from zmqdist.host.descriptors import Descriptor
from zmqdist.launcher import inheritance, settings
from zmqdist.launcher.task import open_channel, receive_files
from zmqdist.serialization import kept_globals
from zmqdist.transports.tuning import STREAM_ALWAYS_FROM
from zmqdist.wire import endpoint
from zmqdist.wire.channels import Dealer
from zmqdist.wire.sockets import shared_context
from zmqdist.wire.waiter import Waiter

_IDLE_SECONDS = 1.0
_own_journals: list[Journal] = []


def serve(fd: int, report: Callable[..., None], _: object) -> None:
    """For bootstrap.py. Returns when the caller says so."""
    with (
        open_channel(fd) as channel,
        contextlib.closing(_Worker(channel)) as worker,
    ):
        while (notice := worker.receive())[0] != messages.STOP:
            started = clock.monotonic()
            worker.run(*notice)
            del notice
            report("batch", clock.monotonic() - started)


def is_worker_loading() -> bool:
    """Whether this process is a worker, and is unpickling a task."""
    return any(journal.is_loading for journal in _own_journals)


def set_up(
    changes: dict[Any, Any], initializer: Callable[..., object] | None, arguments: Sequence[Any]
) -> None:
    """Every worker's first task."""
    settings.apply(changes)
    if initializer:
        with kept_globals.keeping_assignments():
            initializer(*arguments)


class _UnpicklingError(Exception):
    pass


class _Worker:
    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        poller = select.poll()
        poller.register(channel, select.POLLIN)
        self._waiter = Waiter(lambda seconds: poller.poll(seconds * 1000))
        _, (self._listener, *journals) = receive_files(channel) or sys.exit()
        _own_journals.extend(Journal(file.fileno()) for file in journals)
        self._lender, self._borrower = Lender(STREAM_ALWAYS_FROM), Borrower()
        self._unread: deque[list[memoryview]] = deque()
        self._regions: list[object] = []
        self._function: Any = None
        self._pickled_function: Pickled | None = None
        self._has_forked = self._is_child = False
        os.register_at_fork(before=self._note_fork, after_in_child=self._note_child)
        self._dealer = Dealer(endpoint.of_descriptor(self._listener.fileno()), shared_context())
        self._dealer.send([b""], [messages.greeting(journals[0].fileno())])

    def close(self) -> None:
        if not self._is_child:
            self._lender.close()
            self._dealer.close()

    def receive(self) -> tuple[int, list[Descriptor]]:
        """The next byte on the channel, with its files."""
        while not self._waiter.wait(_IDLE_SECONDS):
            self._trim()
        return receive_files(self._channel) or sys.exit()

    def run(self, number: int, files: list[Descriptor]) -> None:
        self._journal = journal = _own_journals[number - 1]
        order = self._read_order()
        self._fds = [file.fileno() for file in files]
        journal.is_loading = True
        self._follow_caller(order)
        journal.is_loading = False
        if order.function != self._pickled_function:
            self._function = None
        self._run_tasks(order)
        self._pickled_function = order.function
        if order.copies != ONE:
            self._function = self._pickled_function = None
        self._borrower.retire_kept(self._has_forked)
        self._has_forked = False

    def _read_order(self) -> Order:
        if data := self._journal.order:
            return messages.from_journal(data)
        frames = self._unread.popleft() if self._unread else self._next_message()
        return messages.from_message(frames)

    def _follow_caller(self, order: Order) -> None:
        """An exception here ends the worker, whose globals would be in an unknown state."""
        if order.folder:
            with contextlib.suppress(OSError):  # it has been removed since
                os.chdir(order.folder)
        inheritance.received_fds.set(self._fds)
        inheritance.adopt_tracker(order.tracker)
        for fields, deliveries in order.news:
            update = kept_globals.Update(*fields)
            kept_globals.apply(update, map(self._open, deliveries))
            if deliveries or update.modules:
                self._function = None

    def _run_tasks(self, order: Order) -> None:
        calls: Iterator[Any]
        if order.has_payloads or self._function is None:
            calls = map(functools.partial(self._run_task, order), order.tasks)
        else:
            calls = (itertools.starmap if order.has_tuples else map)(self._function, order.tasks)
        while True:
            try:
                return self._journal.run(calls, self._encode)
            except BaseException as error:
                if self._is_child:
                    raise
                self._journal.write(_failure(error), self._encode)

    def _run_task(self, order: Order, task: Any) -> Any:
        function = self._function
        if function is None:
            function = self._load(order.function) if order.function else _call
            self._function = None if order.copies == EACH_TASK else function
        arguments = self._load(task) if type(task) is list else task
        return function(*arguments) if order.has_tuples else function(arguments)

    def _load(self, pickled: Pickled) -> Any:
        self._journal.is_loading = True
        try:
            value = kept_globals.unpack(*self._open(pickled))
        except BaseException as error:
            raise _UnpicklingError from error
        finally:
            self._journal.is_loading = False
        # The next tasks may use the same regions, which are slow to map again.
        if pickled[2] and (regions := sys.modules.get("zmqdist.serialization.regions")):
            self._regions = regions.mappings(self._fds)
        return value

    def _open(self, pickled: Pickled) -> tuple[Any, list[Any]]:
        stream, parts, indices = pickled
        inheritance.received_fds.set([self._fds[index] for index in indices])
        buffers: list[Any] = []
        for part in parts:
            if type(part) is list:
                buffers += map(bytearray, part)
            else:
                name, lengths, index, is_shared = part
                borrow = self._borrower.borrow_private if is_shared else self._borrower.borrow
                buffers += borrow(Loan(name, lengths), self._fds[index])
        return buffers.pop() if stream is None else stream, buffers

    def _encode(self, outcome: object) -> bytes:
        return outcomes.encode(outcome, self._lender, self._send)

    def _send(self, buffers: list[memoryview]) -> None:
        self._dealer.send([b""], [*buffers, messages.END])
        while (frames := self._next_message())[-1] != messages.RECEIVED:
            self._unread.append(frames)

    def _next_message(self) -> list[memoryview]:
        while not ((message := self._dealer.receive(_IDLE_SECONDS)) and message.body[-1]):
            self._trim()
        return message.body

    def _trim(self) -> None:
        self._lender.trim()
        self._borrower.trim()
        self._regions = []

    def _note_fork(self) -> None:
        self._has_forked = True

    def _note_child(self) -> None:
        self._is_child = True


def _call(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def _failure(error: BaseException) -> outcomes.Failure:
    if type(error) is _UnpicklingError and error.__cause__:
        return outcomes.Failure(error.__cause__, is_from_unpickling=True)
    return outcomes.Failure(error)
