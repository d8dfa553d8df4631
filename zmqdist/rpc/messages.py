"""Requests and replies as frames: a head, then the arrays that did not go in a loan."""

from __future__ import annotations

import contextlib
import importlib
import io
import pickle
import sys
import types
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import cloudpickle
import msgspec

from shm.pool import Loan
from zmqdist.rpc.current import Scope
from zmqdist.rpc.references import Id, Ticket
from zmqdist.rpc.rref import RRef
from zmqdist.rpc.workers import Peer
from zmqdist.serialization.closures import NAMED_KINDS, ClosurePickler, find
from zmqdist.serialization.pickling import Packer, is_plain_tensor, unpack
from zmqdist.transports.tuning import LOAN_FROM


class Head(msgspec.Struct, array_like=True):
    sender: int
    stream: bytes | None = None
    """The pickle; if it is long, it is the last of the buffers instead."""
    depth: int = 0
    failed: bool = False
    tickets: list[Ticket] = []
    loan: Loan | None = None
    creates: Id | None = None
    scope: bytes | None = None
    function: tuple[str, str] | None = None
    """Its module and name, if it is not in the pickle, where that takes several times longer."""

    @property
    def transport(self) -> str:
        return "segment" if self.loan else "zmq"


_encode = msgspec.msgpack.Encoder().encode
decode_head = msgspec.msgpack.Decoder(Head).decode
_arriving: ContextVar[Sequence[RRef[Any]]] = ContextVar("zmqdist.rpc.arriving")


class _RpcPacker(Packer):
    def __init__(self, to: Peer) -> None:
        super().__init__(same_program=False)
        self.rrefs: list[RRef[Any]] = []
        self.scope: Scope | None = None
        self._main_names = to.main_names

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, NAMED_KINDS):
            if value.__module__ == "__main__" and self._main_names is not None:
                name = getattr(value, "__qualname__", "")
                if find("__main__", name) is value:
                    if name.partition(".")[0] in self._main_names:
                        return NotImplemented
                    return _own_or_copy, (name, _copy_of(value))
        elif isinstance(value, RRef):
            self.rrefs.append(value)
            return _arrived, (len(self.rrefs) - 1,)
        elif self.scope and is_plain_tensor(value) and value.requires_grad:
            return self.scope.reduce_tensor(value)
        return super().reducer_override(value)


def _arrived(index: int) -> RRef[Any]:
    return _arriving.get()[index]


def _copy_of(value: Any) -> bytes | None:
    with contextlib.suppress(Exception):
        file = io.BytesIO()
        ClosurePickler(file).dump(value)
        return file.getvalue()
    return None


def _own_or_copy(name: str, copy: bytes | None) -> Any:
    """For what was defined after `init_rpc`: the receiver may have got there too, or never will."""
    if (own := find("__main__", name)) is not None:
        return own
    if copy is None:
        raise AttributeError(f"__main__ has no {name!r} here; define it before init_rpc()")
    return pickle.loads(copy)


def name_of(function: Any, to: Peer) -> tuple[str, str] | None:
    """For a function at the top of a module that the receiver can import."""
    if type(function) not in (types.FunctionType, types.BuiltinFunctionType):
        return None
    module, name = function.__module__, function.__qualname__
    if getattr(sys.modules.get(module), name, None) is not function:
        return None
    if module == "__main__":
        return (module, name) if name in (to.main_names or ()) else None
    return None if cloudpickle.list_registry_pickle_by_value() else (module, name)


def named(module: str, name: str) -> Any:
    """Unlike a look into `sys.modules`, an import waits while another thread runs the module."""
    return getattr(importlib.import_module(module), name)


def pack(
    value: Any, to: Peer, scope: Scope | None
) -> tuple[bytes, list[memoryview], list[RRef[Any]]]:
    """Has no effect on other workers, so it may fail at any point."""
    try:
        packer: _RpcPacker = to.packers.pop()
    except IndexError:
        packer = _RpcPacker(to)
    packer.scope = scope
    packed = *packer.pack(value), packer.rrefs
    packer.scope, packer.rrefs = None, []
    to.packers.append(packer)
    return packed


def frames_of(head: Head, stream: bytes, buffers: list[memoryview], to: Peer) -> list[Any]:
    """Completes `head`. The frames may refer to the caller's arrays."""
    if len(stream) < LOAN_FROM:
        head.stream = stream
    else:
        buffers = [*buffers, memoryview(stream)]
    if buffers and sum(map(len, buffers)) >= LOAN_FROM:
        head.loan = to.lender.lend(buffers)
    return [_encode(head)] if head.loan else [_encode(head), *buffers]


class Arrival:
    """A message whose loan and RRefs have been taken over, so that dropping it returns them."""

    def __init__(
        self, head: Head, buffers: list[Any], rrefs: list[RRef[Any]], sender: Peer
    ) -> None:
        self.head, self.sender = head, sender
        self._rrefs = rrefs
        self._buffers: list[Any] = []
        self._error: Exception | None = None
        try:
            self._buffers = sender.borrower.borrow(head.loan) if head.loan else buffers
        except OSError as error:
            self._error = sender.failure("reading a message") if sender.has_ended() else error

    def size(self) -> int:
        """Before `unpack`."""
        return len(self.head.stream or b"") + sum(map(len, self._buffers))

    def unpack(self) -> Any:
        """Once only, after which the result alone holds the loan and the RRefs."""
        if self._error:
            raise self._error
        buffers, rrefs, self._buffers, self._rrefs = self._buffers, self._rrefs, [], []
        stream = buffers.pop() if self.head.stream is None else self.head.stream
        if not rrefs:
            return unpack(stream, buffers)
        token = _arriving.set(rrefs)
        try:
            return unpack(stream, buffers)
        finally:
            _arriving.reset(token)
