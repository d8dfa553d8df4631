"""Who is waiting at a barrier. A caller that has given up or died must not count."""

import os
import threading
from typing import NamedTuple

import msgspec

from zmqdist.errors import DistStoreError
from zmqdist.host.process import Process
from zmqdist.store.protocol import Request


class _Thread(NamedTuple):
    process: Process
    ident: int


_decode_caller = msgspec.msgpack.Decoder(tuple[_Thread, bytes]).decode


def new_caller() -> bytes:
    """Names this thread, and one call that it makes."""
    return msgspec.msgpack.encode(((Process.current(), threading.get_ident()), os.urandom(8)))


class Barrier(msgspec.Struct):
    """A thread has one place, so its next call replaces one that failed to leave."""

    passed: int = 0
    """How many callers have passed, in all its uses."""
    size: int = 0
    named: dict[_Thread, bytes] = {}
    unnamed: int = 0

    @property
    def waiting(self) -> int:
        return len(self.named) + self.unnamed

    def arrive(self, request: Request) -> int:
        """Returns the value of `passed` at which this caller may go on."""
        size, caller = request.number, _caller_of(request)
        if not 0 < size < 2**31:
            raise DistStoreError(f"a barrier cannot be for {size} clients")
        others = self.waiting - bool(caller and caller[0] in self.named)
        if others and size != self.size:
            raise DistStoreError(
                f"this call to the barrier {request.keys[0]!r} is for {size} callers, "
                f"but those who came earlier are waiting for {self.size}"
            )
        ticket, self.size = self.passed + size, size
        if others + 1 == size:
            self.passed, self.named, self.unnamed = ticket, {}, 0
        elif caller:
            self.named[caller[0]] = caller[1]
        else:
            self.unnamed += 1
        return ticket

    def leave(self, request: Request) -> bool:
        """Take an arrival back. Returns whether the barrier has let that caller pass already."""
        caller = _caller_of(request)
        if caller and self.named.get(caller[0]) == caller[1]:
            del self.named[caller[0]]
            return False
        return 0 < request.number <= self.passed

    def depends_on_callers(self, arrival: Request) -> bool:
        """Whether the callers that wait now could make this arrival pass, or have it refused."""
        return arrival.number != self.size or self.waiting + 1 >= self.size

    def departures_before(self, arrival: Request) -> list[Request]:
        """A `leave` for each caller that has died, if that matters to this arrival."""
        callers = self.named.items() if self.depends_on_callers(arrival) else ()
        return [
            Request("leave", arrival.keys, [msgspec.msgpack.encode((thread, call))])
            for thread, call in callers
            if thread.process.is_dead()
        ]

    def absent(self, key: str) -> str:
        """What a caller is waiting for, as the end of a sentence."""
        return f"{self.size - self.waiting} more at the barrier {key!r}"


def _caller_of(request: Request) -> tuple[_Thread, bytes] | None:
    try:
        return _decode_caller(request.values[0]) if request.values else None
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise DistStoreError(f"malformed caller in {request.op}: {error}") from None
