"""`Exchange`: blocking collectives on plain numpy arrays, for using shm on its own."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, final

from shm import _core

if TYPE_CHECKING:
    from numpy import dtype, uint8
    from numpy.typing import NDArray


class Hooks(Protocol):
    """What an `Exchange` asks of its user."""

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
    """Blocking collectives among processes that map the same shared memory. Each makes one.

    A collective returns True when it is done. It returns False, having done nothing, unless its
    arrays are contiguous numpy arrays that fit together and the exchange is free for this thread.
    An `op` counts from 0 through SUM, AVG, PRODUCT, MIN, MAX, BAND, BOR and BXOR. A `root` is one
    of `names`.

    Some names here differ from those in the rest of the project: a board is a control block, a note
    is a failure record, and the courier is the caller's own transport.

    Args:
        memory: A writable buffer of `board_bytes` zeroed bytes, shared by all the ranks.
        rank: This process's index in `names`.
        names: A distinct number for each rank, by which roots are given.
        hooks: An object with the methods of `shm.exchange.Hooks`.
        mailbox_bytes: The largest piece that moves in a single round.
        slot_bytes: The size of the chunks in which larger pieces move.
        courier_below: Smaller pieces are left to `hooks.carry`.
        slice_from: From this size each rank reduces only a slice of the array.
        stream_from: A call that reads and writes this much writes its outputs past the cache.
        crowded: There are more ranks than cores, so a waiting rank should not spin.
        first_round: Where the round counter starts, for testing that it wraps.

    Attributes:
        closed: Calls are declined. `leave` sets it, and so does a call that is given up half way.
        owner: If not 0, the only thread whose calls are accepted.
        contended: Set by the caller while other threads wait to become the `owner`.
        runner: The thread that is inside a call, or 0.
        operation: The name of that call.
    """

    def __init__(
        self,
        memory: Any,
        rank: int,
        names: tuple[int, ...],
        hooks: Hooks,
        mailbox_bytes: int,
        slot_bytes: int,
        *,
        courier_below: int = 0,
        slice_from: int = sys.maxsize,
        stream_from: int = sys.maxsize,
        crowded: bool = False,
        first_round: int = 0,
    ) -> None:
        self._hooks = _EngineHooks(hooks)
        self._engine: _core.Engine[_core.Request] = _core.Engine(
            *(memory, rank, names, self._hooks, _Declining(), mailbox_bytes, slot_bytes),
            external_below=courier_below,
            slice_from=slice_from,
            stream_from=stream_from,
            oversubscribed=crowded,
            first_round=first_round,
            traced=True,
        )
        self._size, self._mailbox_bytes = len(names), mailbox_bytes
        self._lock = threading.RLock()
        self.closed = self.contended = False
        self.owner = self.runner = 0
        self.operation = ""

    @property
    def started(self) -> int:
        """How many calls have begun."""
        return self._engine.collectives_started

    def barrier(self) -> bool:
        """Wait until every rank has called this. Returns False if declined."""
        return self._run("barrier", (), ())

    def broadcast(self, array: Any, root: Any, /) -> bool:
        """Copy the `array` of `root` into that of every other rank. Returns False if declined."""
        return self._run("broadcast", (array,), (root,), None)

    def all_reduce(self, array: Any, op: Any, /) -> bool:
        """Combine every rank's `array` with `op`, in place. Returns False if declined."""
        return self._run("all_reduce", (array,), (op,))

    def reduce(self, array: Any, op: Any, root: Any, /) -> bool:
        """Combine every rank's `array` with `op` into that of `root`. Returns False if declined."""
        return self._run("reduce", (array,), (op, root), None)

    def all_gather(self, outputs: Any, input: Any, /) -> bool:
        """Put each rank's `input` in its entry of the list `outputs`. Returns False if declined."""
        return self._run("all_gather", (outputs, input), ())

    def all_gather_single(self, output: Any, input: Any, /) -> bool:
        """Put every rank's `input`, in order, in one `output`. Returns False if declined."""
        return self._run("all_gather_single", (output, input), ())

    def gather(self, outputs_or_none: Any, input: Any, root: Any, /) -> bool:
        """Put each rank's `input` in its entry of the list `outputs_or_none` on `root`.

        The other ranks pass None for that list. Returns False if declined.
        """
        return self._run("gather", (outputs_or_none, input), (root,), None)

    def scatter(self, output: Any, inputs_or_none: Any, root: Any, /) -> bool:
        """Put each entry of the list `inputs_or_none` on `root` in one rank's `output`.

        The other ranks pass None for that list. Returns False if declined.
        """
        return self._run("scatter", (output, inputs_or_none), (root,), None)

    def reduce_scatter(self, output: Any, inputs: Any, op: Any, /) -> bool:
        """Combine entry i of every rank's `inputs` with `op` into the `output` of rank i.

        Returns False if declined.
        """
        return self._run("reduce_scatter", (output, inputs), (op,))

    def reduce_scatter_single(self, output: Any, input: Any, op: Any, /) -> bool:
        """Combine every rank's `input` with `op`, and put part i in the `output` of rank i.

        Returns False if declined.
        """
        return self._run("reduce_scatter_single", (output, input), (op,))

    def all_to_all(self, outputs: Any, inputs: Any, /) -> bool:
        """Send entry i of `inputs` to rank i, and put what rank i sends in entry i of `outputs`.

        Returns False if declined.
        """
        return self._run("all_to_all", (outputs, inputs), ())

    def all_to_all_single(self, output: Any, input: Any, /) -> bool:
        """Send each rank an equal run of the rows of `input`, and put those received in `output`.

        Both may instead be lists, as for `all_to_all`. Returns False if declined.
        """
        if type(output) is list:
            return self.all_to_all(output, input)
        return self._run("all_to_all_single", (output, input), (), None, None)

    def all_gather_bytes(self, operation: str, blob: bytes, /) -> list[bytes] | None:
        """Return every rank's `blob`, each up to a mailbox long, or None if declined.

        `operation` names the call, and must be the same on every rank.
        """
        if not isinstance(blob, bytes) or len(blob) > self._mailbox_bytes:
            raise ValueError(f"expected at most {self._mailbox_bytes} bytes")
        gather = self._engine.all_gather_bytes
        blobs = self._in_turn(operation, (), lambda: gather(operation, blob, False, None))
        return blobs or None

    def swap(self, blob: bytes, /) -> list[bytes]:
        """Return every rank's `blob`, without any check. Hooks use this inside a call."""
        return self._engine.swap(blob)

    def take_turn(self) -> bool:
        """Become the `owner`, and return True, if the exchange is free and not `contended`."""
        with self._lock:
            if self.owner or self.runner or self.contended:
                return False
            self.owner = threading.get_ident()
            return True

    def end_turn(self) -> bool:
        """Stop being the `owner`. False, with nothing done, if it is `contended`."""
        if self.owner == threading.get_ident():
            if self.contended:
                return False
            self.owner = 0
        return True

    def missing(self) -> list[int]:
        """The ranks that a call in progress waits for."""
        head = self._engine.head()
        return head[1] if head else []

    def release(self) -> bool:
        """Close, and let go of the memory. False, with the memory still held, during a call."""
        self.closed = True
        if self.runner:
            return False
        self._size = 0
        return self._engine.close()

    def leave(self) -> None:
        """Close, and tell the other ranks."""
        self.closed = True
        self._engine.end()

    def has_left(self, rank: int, /) -> bool:
        """Return whether that `rank` has called `leave`."""
        return self._checked(rank) in self._engine.left()

    def write_note(self, note: bytes, /) -> None:
        """Leave a `note` of up to 504 bytes, for the others to read once this rank is gone."""
        self._engine.write_record(note)

    def read_note(self, rank: int, /) -> bytes:
        """Return what that `rank` passed to `write_note`, or empty bytes."""
        return self._engine.read_record(self._checked(rank))

    def waits(self) -> list[float]:
        """Seconds waited for each rank since this was last called. The first call starts that."""
        waits, self._hooks.waits = self._hooks.waits, [0.0] * self._size
        return (waits or [0.0] * self._size)[: self._size]

    def carried(self) -> tuple[tuple[int, int], ...]:
        """Calls and bytes by `Hooks.carry`, through the mailboxes, and through the slots."""
        return self._engine.carried()[:3]

    def _checked(self, rank: int) -> int:
        if not 0 <= rank < self._size:
            raise ValueError(f"there is no rank {rank}")
        return rank

    def _run(
        self, operation: str, arrays: tuple[Any, ...], numbers: tuple[Any, ...], *rest: None
    ) -> bool:
        def call() -> bool:
            getattr(self._engine, operation)(*arrays, *numbers, *rest, False)
            return True

        plain = all(_is_plain(each, "reduce" in operation) for each in arrays)
        return plain and bool(self._in_turn(operation, (*arrays, *numbers), call))

    def _in_turn(self, operation: str, arguments: tuple[Any, ...], call: Callable[[], Any]) -> Any:
        thread = threading.get_ident()
        with self._lock:
            if self.closed or self._engine.ended or self.runner or self.owner not in (0, thread):
                return False
            self.runner, self.operation, self._hooks.arguments = thread, operation, arguments
        try:
            return call()
        except _Declined:
            return False
        finally:
            self.closed |= self._engine.ended
            self.runner, self.operation, self._hooks.arguments = 0, "", ()


def _is_plain(value: Any, reducing: bool) -> bool:
    if type(value) is list:
        return all(_is_plain(each, reducing) for each in value)
    if type(value) is not sys.modules["numpy"].ndarray:
        return value is None
    flags = value.flags
    return bool(flags.c_contiguous and flags.aligned and (value.dtype.isnative or not reducing))


class _Declined(Exception):
    pass


class _Declining:
    """In place of an engine's checks, which would convert an argument or say what is wrong."""

    def __getattr__(self, check: str) -> NoReturn:
        raise _Declined


class _EngineHooks:
    """Puts an engine's questions to an exchange's hooks."""

    def __init__(self, hooks: Hooks) -> None:
        self._hooks = hooks
        self.arguments: tuple[Any, ...] = ()
        self.waits: list[float] = []

    def check(self, awaited: _core.Request, waited: float) -> float:
        return self._hooks.check(waited)

    def explain(self, request: _core.Request) -> Exception:
        return self._hooks.explain(self.arguments)

    def carry(self, request: _core.Request) -> None:
        from shm.requests import collective

        call = collective(request)
        if call.largest:
            sample = next(each for each in self.arguments if each is not None)
            dtype = (sample[0] if type(sample) is list else sample).dtype
            op = -1 if call.op is None else call.op
            self._hooks.carry(*_core.pieces(request), call.largest, dtype, op)

    def trace(self, request: _core.Request, error: BaseException | None) -> None:
        if self.waits:
            from shm.requests import collective

            self.waits = [a + b for a, b in zip(self.waits, collective(request).waits, strict=True)]

    def failure(self) -> Exception:
        return RuntimeError("the exchange was closed during the call")
