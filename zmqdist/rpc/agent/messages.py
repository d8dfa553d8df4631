"""A call or a reply as ZeroMQ frames: a header, and then the arrays that did not go in a loan."""

from __future__ import annotations

import sys
import types
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import msgspec

from shm.pool import Loan
from zmqdist.base.arrays import is_tensor
from zmqdist.base.error_classes import also_as
from zmqdist.base.tracers import active_tracer, untraceable
from zmqdist.rpc.core import reentry
from zmqdist.rpc.core.scope import Scope
from zmqdist.rpc.core.workers import Peer
from zmqdist.rpc.rref.context import Reference, RRefContext
from zmqdist.rpc.rref.rref import RRef, public_rref, reference_of
from zmqdist.rpc.rref.table import ForkData, Id
from zmqdist.serialization import definitions, pickling
from zmqdist.transports.tuning import LOAN_FROM


class Header(msgspec.Struct, array_like=True):
    sender: int
    stream: bytes | None = None
    """The pickle. If it is long, it is the last of the buffers instead."""
    depth: int = 0
    """How many calls this one is nested in; see core/thread_pool.py."""
    failed: bool = False
    """In a reply: the pickle holds an exception."""
    forks: list[ForkData] = []
    loan: Loan | None = None
    creates: Id | None = None
    """For `remote`: the result stays with the callee under this id."""
    scope: bytes | None = None
    function: tuple[str, str] | None = None
    """Its module and name, unless it is in the pickle, which takes several times longer."""
    is_control: bool = False
    """The pickle holds a control message, and not a function with its arguments."""

    @property
    def transport(self) -> str:
        return "segment" if self.loan else "zmq"


_encode = msgspec.msgpack.Encoder().encode
decode_header = msgspec.msgpack.Decoder(Header).decode
_arriving: ContextVar[Sequence[Reference]] = ContextVar("zmqdist.rpc.arriving")


def pack(
    value: Any, to: Peer, scope: Scope | None
) -> tuple[bytes, list[memoryview], list[Reference]]:
    """The pickle, its buffers, and the references in it. No other worker is involved yet."""
    references: list[Reference] = []

    def reduce(value: Any) -> Any:
        if isinstance(value, RRef):
            return public_rref, (reference_of(value),)
        if type(value) is Reference:
            references.append(value)
            return _arrived, (len(references) - 1,)
        if not is_tensor(value):
            return None
        if tracer := active_tracer():
            raise untraceable(tracer, "an RPC", "make the call outside the trace")
        return scope.reduce_tensor(value) if scope and value.requires_grad else None

    return *pickling.pack(value, to.receiver, reduce), references


def _arrived(index: int) -> Reference:
    return _arriving.get()[index]


def name_of(function: Any, to: Peer) -> tuple[str, str] | None:
    """The module and name of a function that the receiver is sure to have, or else None."""
    if type(function) not in (types.FunctionType, types.BuiltinFunctionType):
        return None
    module, name = function.__module__, function.__qualname__
    if getattr(sys.modules.get(module), name, None) is not function:
        return None
    if module in definitions.MAIN_MODULES:
        return ("__main__", name) if definitions.has_in_main(to.receiver, name) else None
    return (module, name) if definitions.is_importable(function) else None


def named(module: str, name: str) -> Any:
    """Import rather than look in `sys.modules`, to wait for a thread that is still importing it."""
    try:
        __import__(module)  # in C, and so quicker than importlib
        return getattr(sys.modules[module], name)
    except AttributeError as error:
        raise also_as(RuntimeError, error) from None


def frames_of(header: Header, stream: bytes, buffers: list[memoryview], to: Peer) -> list[Any]:
    """Completes `header`. The frames may refer to the caller's arrays."""
    if len(stream) < LOAN_FROM:
        header.stream = stream
    else:
        buffers = [*buffers, memoryview(stream)]
    if buffers and sum(map(len, buffers)) >= LOAN_FROM and not reentry.is_reentered():
        with reentry.needing_this_thread():  # the lender has a lock of its own
            header.loan = to.lender.lend(buffers)
    return [_encode(header)] if header.loan else [_encode(header), *buffers]


class Received:
    """A message that has taken over its loan and its references, so dropping it releases them."""

    def __init__(self, header: Header, body: list[memoryview], rrefs: RRefContext) -> None:
        self.header = header
        self.sender = sender = rrefs.workers.peers[header.sender]
        self._references = [rrefs.receive(data) for data in header.forks]
        self._buffers: list[Any] = []
        self._error: Exception | None = None
        try:
            self._buffers = sender.borrower.borrow(header.loan) if header.loan else body[1:]
        except OSError as error:
            self._error = sender.failure("reading a message") if sender.has_ended() else error

    def size(self) -> int:
        """The payload's bytes. Call this before `unpack`."""
        return len(self.header.stream or b"") + sum(map(len, self._buffers))

    def unpack(self) -> Any:
        """Call this once only. Afterwards the result alone holds the loan and the references."""
        if self._error:
            raise self._error
        buffers, references, self._buffers, self._references = (
            self._buffers,
            self._references,
            [],
            [],
        )
        stream = buffers.pop() if self.header.stream is None else self.header.stream
        if not references:
            return pickling.unpack(stream, buffers)
        token = _arriving.set(references)
        try:
            return pickling.unpack(stream, buffers)
        finally:
            _arriving.reset(token)


def release_unsent(header: Header, to: Peer, rrefs: RRefContext) -> None:
    """Release the forks and the loan that were set aside for a message which did not leave."""
    rrefs.drop_unsent(header.forks)
    if header.loan:
        to.lender.recall(header.loan)
