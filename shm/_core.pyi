from typing import Any, Final, Protocol, final

from numpy import dtype, uint8
from numpy.typing import NDArray

MAX_RANKS: Final[int]
MESSAGE_HEADER: Final[str]
"""A `struct` format: tag, bytes, dtype code, item size, dtype kind, lane."""

def board_bytes(size: int, mailbox_bytes: int, slot_bytes: int, /) -> int:
    """The zeroed memory that an `Exchange` among `size` ranks needs."""

def copy(to: Any, source: Any, streaming: bool = False, /) -> None:
    """Copy between contiguous buffers that do not overlap, without the GIL."""

def sleep_on(word: Any, expected: int, seconds: float, /) -> None:
    """Sleep until `wake`, unless the buffer's first 32 bits differ from `expected`."""

def wake(word: Any, /) -> None: ...
def choose_vectors(portable: bool, /) -> None: ...
def vector_level() -> str:
    """The copy and reduce loops in use: "avx2" or "portable"."""

class _Hooks(Protocol):
    def check(self, waited: float, /) -> float:
        """Called between sleeps. Raise to give up, or return the seconds to sleep next."""

    def explain(self, arguments: tuple[Any, ...], /) -> Exception:
        """The ranks' calls differ. Return the error to raise; the exchange stays usable."""

    def carry(
        self,
        sends: list[NDArray[uint8]],
        receives: list[NDArray[uint8]],
        largest: int,
        dtype: dtype[Any],
        op: int,
        /,
    ) -> None:
        """Move pieces below `courier_below`. If `op` is not -1, reduce into the own receive."""

@final
class Exchange:
    """One rank's place on a board of shared memory, and the collectives over it.

    A collective returns False, having done nothing, unless its arrays are contiguous numpy arrays
    that fit together and the exchange is free for this thread. `op` counts from 0 through SUM,
    AVG, PRODUCT, MIN, MAX, BAND, BOR, BXOR. A `root` is one of `names`.
    """

    closed: bool
    """Calls are declined. Set by `leave`, and when a call is given up half way."""
    owner: int
    """If not 0, the only thread whose calls are accepted."""
    contended: bool
    """Others are waiting, so turns are passed on by the caller and not by the two methods."""

    def __new__(
        cls,
        memory: Any,
        rank: int,
        names: tuple[int, ...],
        hooks: _Hooks,
        mailbox_bytes: int,
        slot_bytes: int,
        *,
        courier_below: int = 0,
        slice_from: int = ...,
        stream_from: int = ...,
        crowded: bool = False,
        first_round: int = 0,
    ) -> Exchange: ...
    @property
    def runner(self) -> int:
        """The thread that is inside a call, or 0."""
    @property
    def operation(self) -> str:
        """The name of that call."""
    @property
    def started(self) -> int:
        """How many calls have begun."""

    def barrier(self) -> bool: ...
    def broadcast(self, array: Any, root: Any, /) -> bool: ...
    def all_reduce(self, array: Any, op: Any, /) -> bool: ...
    def reduce(self, array: Any, op: Any, root: Any, /) -> bool: ...
    def all_gather(self, outputs: Any, input: Any, /) -> bool: ...
    def all_gather_single(self, output: Any, input: Any, /) -> bool: ...
    def gather(self, outputs_or_none: Any, input: Any, root: Any, /) -> bool: ...
    def scatter(self, output: Any, inputs_or_none: Any, root: Any, /) -> bool: ...
    def reduce_scatter(self, output: Any, inputs: Any, op: Any, /) -> bool: ...
    def reduce_scatter_single(self, output: Any, input: Any, op: Any, /) -> bool: ...
    def all_to_all(self, outputs: Any, inputs: Any, /) -> bool: ...
    def all_to_all_single(self, output: Any, input: Any, /) -> bool: ...
    def all_gather_bytes(self, operation: str, blob: bytes, /) -> list[bytes] | None:
        """Every rank's blob, each up to a mailbox long; None if declined."""

    def swap(self, blob: bytes, /) -> list[bytes]:
        """The same without any check, for hooks to use inside a call."""

    def take_turn(self) -> bool:
        """Become the `owner`, if the exchange is free and not `contended`."""

    def end_turn(self) -> bool:
        """Stop being the `owner`. False, with nothing done, if it is `contended`."""

    def missing(self) -> list[int]:
        """The ranks that a call in progress waits for."""

    def release(self) -> bool:
        """Close, and let go of the memory. False, with the memory still held, during a call."""

    def leave(self) -> None: ...
    def has_left(self, rank: int, /) -> bool: ...
    def write_note(self, note: bytes, /) -> None:
        """Leave up to 504 bytes for the others to read once this rank has left or died."""

    def read_note(self, rank: int, /) -> bytes: ...
    def waits(self) -> list[float]:
        """Seconds waited for each rank since this was last called. The first call starts that."""

    def carried(self) -> tuple[tuple[int, int], ...]:
        """Calls and bytes by courier, mailbox and segment."""

def rings_bytes(size: int, ring_bytes: int, /) -> int:
    """The zeroed memory that `Rings` among `size` ranks need, wide rings apart."""

def dtype_code(array: Any, /) -> int:
    """A number that is equal for arrays whose bytes mean the same."""

@final
class Rings:
    """One rank's ends of the byte streams between every two ranks: a narrow and a wide one.

    The wide ring from `a` to `b` lies at `(a * size + b) * wide_bytes` in `wide_memory`. It is
    untouched until `widen`, so its memory need not be reserved before that.
    """

    idle: bool
    """Whether `send` and `recv` may act. Clear it while the other methods are in use."""

    def __new__(
        cls,
        memory: Any,
        wide_memory: Any,
        rank: int,
        names: tuple[int, ...],
        ring_bytes: int,
        wide_bytes: int,
        inline_bytes: int,
        courier_below: int,
        crowded: bool,
    ) -> Rings: ...
    @property
    def moves(self) -> int:
        """Changes whenever this rank writes or reads."""

    def send(self, array: Any, name: Any, tag: Any, /) -> bool:
        """Write a whole message if there is room for it now. Otherwise do nothing."""

    def recv(self, array: Any, name: Any, tag: Any, /) -> bool:
        """Read a whole message if the next one fits and comes soon. Otherwise do nothing."""

    def widen(self, to: int, /) -> None: ...
    def write(self, to: int, wide: bool, data: Any, /) -> int:
        """As much as fits; returns how much that was."""

    def read(self, source: int, wide: bool, into: Any, /) -> int: ...
    def unread(self, source: int, to: int, /) -> int:
        """The bytes in a narrow ring."""

    def activity(self) -> int:
        """Changes whenever another rank writes to this one or reads from it."""

    def doze(self, activity: int, seconds: float, /) -> bool:
        """Wait until `activity()` differs. False if the time ran out first."""

    def release(self) -> bool: ...
