"""What Python gives an engine: its settings, and the two sets of functions that it calls back."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn, Protocol, TypeVar

NEVER = sys.maxsize
_UNEXPECTED = "the engine has called a hook that its kind of group does not need"
R = TypeVar("R", contravariant=True)
"""The engine's class of requests."""


class WideSlots(NamedTuple):
    """See csrc/core/wide_slots.h."""

    memory: Any
    fd: int
    offset: int
    stride: int
    places: tuple[int, ...]
    state: bytearray


class Settings(NamedTuple):
    """Sizes are in bytes. zmqdist/transports/tuning.py explains and chooses them."""

    rank: int
    global_ranks: tuple[int, ...]
    mailbox: int
    slot: int
    eager_ring: int = 0
    """With 0, the memory has no rings for messages."""
    bulk_ring: int = 0
    eager_limit: int = 0
    fd: int = 0
    """The memory's file, in which each ring is reserved before its first use."""
    socket_below: int = 0
    """The hooks move smaller payloads, through sockets."""
    slice_from: int = NEVER
    direct_from: int = NEVER
    stream_from: int = NEVER
    kernel_from: int = NEVER
    fan_in: int = 0
    ranks_per_node: int = 0
    wide_slot: int = 0
    wide_slots: WideSlots | None = None
    first_round: int = 0
    is_oversubscribed: bool = False
    is_traced: bool = False
    spans_hosts: bool = False
    """The memory is private, and the hooks move every payload."""


class Hooks(Protocol[R]):
    """They do what needs Python, and are never called under the engine's lock.

    Those that raise here are needed only on one host, or only across hosts.
    """

    def check(self, awaited: R | None, waited: float, /) -> float:
        """A wait drags on, or a rank has gone. Return the seconds until the next check.

        To give up, call `end`. `waited` is 0 if the wait has a time limit of its own.
        """

    def failure(self) -> Exception:
        """Why the engine has ended, for a request that was aborted or refused."""

    def explain(self, request: R, /) -> Exception:
        """The ranks' calls differ. This may use `swap`."""
        raise RuntimeError(_UNEXPECTED)

    def explain_message(self, request: R, /) -> Exception:
        """A message does not fit its receive, or a send has found no memory for its ring."""

    def find_overlap(self, request: R, /) -> Exception | None:
        """Some rank's output lies in a shared mapping. With None the call goes on; see `swap`."""
        raise RuntimeError(_UNEXPECTED)

    def carry(self, request: R, /) -> Exception | None:
        """Move the `pieces` of a collective through sockets. This may use `swap`."""

    def send_payload(self, request: R, /) -> None:
        """Send a message's payload through a socket, ahead of its header."""
        raise RuntimeError(_UNEXPECTED)

    def fetch_payload(self, request: R, /) -> None:
        """Receive such a payload, and pass it to `deliver`."""
        raise RuntimeError(_UNEXPECTED)

    def transfer(self, request: R, /) -> None:
        """Across hosts: `deliver` a send once it has gone, and `inject` each message that comes."""
        raise RuntimeError(_UNEXPECTED)

    def disconnect(self) -> None:
        """Across hosts: tell the other ranks that an interrupted call has ended the engine."""
        raise RuntimeError(_UNEXPECTED)

    def refuse_to_wait(self, request: R, seconds: float, /) -> NoReturn:
        """The timeout of a `wait` has run out."""

    def start_thread(self) -> None:
        """Start a thread that calls `serve`."""

    def trace(self, request: R, error: BaseException | None, /) -> None:
        """A request of a traced engine is done."""


class Checks(Protocol):
    """They convert an argument that is not in its usual form, or raise an error that names it."""

    def array(self, operation: str, what: str, value: Any, writable: bool, /) -> Any: ...
    def group_rank(self, ranks: Sequence[int], what: str, rank: Any, in_group: Any, /) -> int: ...
    def identity(self, operation: str, op: int, element: int, /) -> bytes: ...
    def reduce_op(self, operation: str, op: Any, /) -> tuple[int, float]: ...
    def rows(self, operation: str, what: str, values: Any, own: int, ranks: int, /) -> Any: ...
    def seconds(self, timeout: Any, /) -> float | None: ...
    def split_sizes(
        self, operation: str, what: str, value: Any, sizes: Any, ranks: int, /
    ) -> list[int]: ...
    def tag(self, operation: str, value: Any, /) -> int: ...
    def check_absent(
        self, operation: str, what: str, values: Any, root: int, own: int, /
    ) -> None: ...
    def check_disjoint(self, operation: str, what: str, outputs: Sequence[Any], /) -> None: ...
    def check_not_traced(self, operation: str, /) -> None: ...
    def refuse_dtype(self, operation: str, what: str, value: Any, other: Any, /) -> NoReturn: ...
    def refuse_nested(self, operation: str, /) -> NoReturn: ...
    def refuse_op(self, operation: str, op: int, value: Any, /) -> NoReturn: ...
    def refuse_send_to_self(self, operation: str, /) -> NoReturn: ...
    def refuse_size(
        self, operation: str, what: str, value: Any, part: Any, times: int, /
    ) -> NoReturn: ...
