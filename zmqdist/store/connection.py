"""A client's connection to a store's server."""

import contextlib
import os
from typing import Any

import msgspec

from zmqdist.base import clock
from zmqdist.errors import DistError, DistNetworkError
from zmqdist.host.process import Process
from zmqdist.store.protocol import (
    Request,
    StoreGoneError,
    StoreTimeoutError,
    decode_reply,
    encode_request,
)
from zmqdist.store.server import ServerInfo
from zmqdist.wire.endpoint import check_not_removed
from zmqdist.wire.req_client import DisconnectedError, ReqClient

# The server reports timeouts, since it knows which keys are missing. A client gives up by itself
# only if the server has not answered this many seconds later.
_GRACE = 1.0


class Connection:
    """A request is sent once and never again, so nothing can be applied twice."""

    def __init__(self, endpoint: str, seconds: float, *, worker: bool = False) -> None:
        self.endpoint = endpoint
        self._client = ReqClient(endpoint)
        self._name = os.urandom(8).hex()
        self._ended: str | None = None
        try:
            self.server_info = self._say_hello(seconds, worker)
        except BaseException:
            self._client.close()
            raise

    def execute(self, request: Request, grace: float = _GRACE) -> Any:
        request.server = self.server_info.server
        deadline = clock.monotonic() + request.timeout + grace

        def check() -> None:
            if self._ended or self.server_info.process.is_dead():
                raise DisconnectedError
            if clock.monotonic() > deadline:
                raise StoreTimeoutError(
                    f"timeout after {request.timeout:g} s: the store at {self.endpoint} "
                    f"does not answer, and may still apply this {request.op}"
                )

        if not self._ended:
            try:
                return decode_reply(self._client.request([encode_request(request)], check)[0])
            except (DisconnectedError, StoreGoneError):
                check_not_removed(self.endpoint)
                self._end("is gone: its server has stopped or died")
        raise StoreGoneError(f"the store at {self.endpoint} {self._ended}")

    def close(self) -> None:
        with contextlib.suppress(DistError):
            self.execute(Request("bye", [self._name]), grace=0.25)
        self._end("is closed")

    def _end(self, reason: str) -> None:
        self._ended = self._ended or reason
        self._client.close()

    def _say_hello(self, seconds: float, worker: bool) -> ServerInfo:
        """Waits for a server to appear. Unlike other requests, this one is safe to repeat."""
        deadline = clock.monotonic() + seconds
        identity = msgspec.msgpack.encode(Process.current())
        hello = encode_request(Request("hello", [self._name], [identity], int(worker)))

        def check() -> None:
            if clock.monotonic() > deadline:
                check_not_removed(self.endpoint)
                raise DistNetworkError(
                    f"timeout after {seconds:g} s: no zmqdist store answers at {self.endpoint}; "
                    "check the address, and that its host has started"
                )

        while True:
            try:
                reply = self._client.request([hello], check)
                return msgspec.convert(decode_reply(reply[0]), ServerInfo)
            except DisconnectedError:
                check()
