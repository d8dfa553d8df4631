"""Requests and replies. docs/stores.md describes them as they travel."""

import enum
from typing import Any

import msgspec

from zmqdist.base.units import KIB, MIB, format_bytes
from zmqdist.errors import DistError, DistNetworkError, DistStoreError, QueueEmptyError

VERSION = 1
LONGEST_KEY = 64 * KIB
LONGEST_VALUE = 128 * MIB
LONGEST_MESSAGE = 256 * MIB


class Request(msgspec.Struct, array_like=True):
    op: str
    keys: list[str] = []
    values: list[bytes] = []
    number: int = 0
    timeout: float = 0.0
    """How long the request may block, in seconds; 0 for no limit."""
    server: int = 0
    """The server that it is meant for, so that a later one at the address refuses it; 0 for any."""


class Status(str, enum.Enum):
    OK = "ok"
    TIMEOUT = "timeout"
    EMPTY = "empty"
    GONE = "gone"
    ERROR = "error"


class StoreTimeoutError(DistStoreError):
    """What was waited for did not come."""


class StoreGoneError(DistNetworkError):
    """The server that this client knew has stopped, and the contents with it."""


_ERRORS: dict[Status, type[DistError]] = {
    Status.GONE: StoreGoneError,
    Status.TIMEOUT: StoreTimeoutError,
    Status.EMPTY: QueueEmptyError,
    Status.ERROR: DistStoreError,
}
_OK = Status.OK  # looking a member up takes as long as encoding a small reply
_PREFIX = bytes([VERSION])
_encode = msgspec.msgpack.Encoder().encode
_decode_request = msgspec.msgpack.Decoder(Request).decode
_decode_reply = msgspec.msgpack.Decoder(tuple[Status, Any]).decode


def nested_call() -> DistStoreError:
    """The error for a signal handler or finalizer that uses a store in the middle of a request."""
    return DistStoreError("the store is in use by the call that this one has interrupted")


def check_size(what: str, size: int, limit: int, error: type[Exception] = ValueError) -> None:
    if size > limit:
        raise error(f"{what} of {size:,} bytes is over the store's limit of {format_bytes(limit)}")


def check_sizes(request: Request, error: type[Exception] = ValueError) -> None:
    for key in request.keys:
        if len(key) > LONGEST_KEY // 4:
            check_size(f"the key {key[:40]!r}...", len(key.encode()), LONGEST_KEY, error)
    for value in request.values:
        if len(value) > LONGEST_VALUE:
            check_size(f"a value for {shown(request.keys)}", len(value), LONGEST_VALUE, error)


def shown(keys: list[str]) -> str:
    """Keys for a message, cut short if there are very many."""
    more = f" and {len(keys) - 100} more" if len(keys) > 100 else ""
    return ", ".join(repr(key[:200]) for key in keys[:100]) + more


def encode_request(request: Request) -> bytes:
    frame = _PREFIX + _encode(request)
    if len(frame) > LONGEST_MESSAGE:
        check_size("a request", len(frame), LONGEST_MESSAGE)
    return frame


def decode_request(frame: memoryview) -> Request:
    try:
        request = _decode_request(_body(frame))
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise DistStoreError(f"malformed request: {error}") from None
    if len(frame) > LONGEST_KEY:  # which is the smallest of the limits
        check_sizes(request, DistStoreError)
    return request


def encode_result(result: object) -> bytes:
    return _PREFIX + _encode((_OK, result))


def encode_error(error: DistError) -> bytes:
    status = next((s for s, kind in _ERRORS.items() if isinstance(error, kind)), Status.ERROR)
    message = str(error).encode(errors="backslashreplace").decode()  # it may name any path
    return _PREFIX + _encode((status, message))


def decode_reply(frame: memoryview) -> Any:
    """The result; raises the error if that is what the server sent."""
    try:
        status, result = _decode_reply(_body(frame))
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise DistStoreError(f"the reply is not from a zmqdist store: {error}") from None
    if status is not _OK:
        raise _ERRORS[status](result)
    return result


def _body(frame: memoryview) -> memoryview:
    if not frame or frame[0] != VERSION:
        found = frame[0] if frame else "none"
        raise DistStoreError(f"this store speaks version {VERSION}, but the message has {found}")
    return frame[1:]
