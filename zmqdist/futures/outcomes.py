"""What a task has returned or raised, as a record in its batch's journal.

The journal encodes plain values itself. Any other record is a whole pickle with its buffers, or
says where they are: in a loan, or in a message that the caller has received already.
"""

from __future__ import annotations

import marshal
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any

from shm.core import LONGEST_RECORD
from shm.pool import Borrower, Lender, Loan
from zmqdist.serialization import exceptions, frame
from zmqdist.serialization.definitions import LAUNCHER
from zmqdist.serialization.pickling import pack, unpack

_IN_LOAN, _IN_MESSAGE = b"\1", b"\2"  # neither starts what `frame.to_bytes` returns


class Raised:
    """In place of a result."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class RemoteTraceback(Exception):
    """The `__cause__` of a task's exception. Its text is the traceback in the worker."""


def broken(problem: str, cause: BaseException | None = None) -> BaseException:
    from concurrent.futures.process import BrokenProcessPool

    error = BrokenProcessPool(problem)
    error.__cause__ = cause
    return error


class Failure:
    """In a worker. It is unpickled as `Raised`."""

    def __init__(self, error: BaseException, is_from_unpickling: bool = False) -> None:
        frames = error.__traceback__
        while frames and str(frames.tb_frame.f_globals.get("__name__")).startswith(__package__):
            frames = frames.tb_next
        try:
            text = "".join(traceback.format_exception(type(error), error, frames))
        except Exception:  # one of the exception's own methods has failed
            text = "".join(traceback.format_tb(frames))
        described = exceptions.describe(error, receiver=LAUNCHER, may_exit=True)
        self._arguments = described, text, is_from_unpickling

    def __reduce__(self) -> Any:
        return _raised, self._arguments


def _raised(described: exceptions.RemoteException, text: str, is_from_unpickling: bool) -> Raised:
    error = exceptions.rebuild(described)
    error.__cause__ = RemoteTraceback(f"in the worker:\n{text.rstrip()}")
    if is_from_unpickling:
        return Raised(broken(f"the worker could not unpickle the task: {error!r}", error))
    return Raised(error)


def encode(value: object, lender: Lender, send: Callable[[list[memoryview]], None]) -> bytes:
    stream, buffers = pack(value, LAUNCHER)
    if record := frame.to_bytes_within((stream, buffers), LONGEST_RECORD):
        return record
    buffers.append(memoryview(stream))
    if loan := lender.lend(buffers):
        return _IN_LOAN + marshal.dumps(tuple(loan))
    send(buffers)
    return _IN_MESSAGE


class Decoder:
    """In the caller, for the records of one worker."""

    def __init__(self) -> None:
        self.borrower = Borrower()
        self.messages: deque[list[memoryview]] = deque()

    def decode(self, record: bytes) -> Any:
        try:
            if record == _IN_MESSAGE:
                *buffers, stream = self.messages.popleft()
            elif record.startswith(_IN_LOAN):
                *buffers, stream = self.borrower.borrow(Loan(*marshal.loads(record[1:])))
            else:
                return frame.load(record)
            return unpack(stream, buffers)
        except BaseException as error:
            return Raised(broken(f"the task's result could not be unpickled: {error!r}", error))
