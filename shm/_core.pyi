from collections.abc import Callable
from typing import Any, Final, Generic, TypeVar, final

from numpy import uint8
from numpy.typing import NDArray

_W = TypeVar("_W", bound=Request)
_Rank = int | None

MAX_RANKS: Final[int]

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

def rings_bytes(size: int, ring_bytes: int, /) -> tuple[int, int]:
    """For the eager rings among `size` ranks: the memory to reserve at first, and that to map."""

def adopt_arena(memory: Any, fd: int, /) -> None:
    """Let peers reach arrays in this mapping of the file `fd`. Both must last for ever."""

def is_plain(value: object, /) -> bool:
    """Whether it is a small tree of built-in values, for which plain `pickle` is enough."""

def move_memory(donor: Any, tensor: Any, /) -> bool:
    """Give a new tensor the memory of another, whose storage has the same size. It stays resizable.

    False, with nothing changed, if this torch's storages are not as expected.
    """

def details(request: Request, /) -> tuple[bool, dict[str, Any], dict[str, Any]]:
    """The fields of the classes in requests.py."""

def pieces(request: Request, /) -> tuple[list[NDArray[uint8]], list[NDArray[uint8]]]:
    """Views of what a pending collective sends to each rank, and where it puts what it gets.

    A reduction has only this rank's own receive. A send has its payload as the only piece.
    """

class Request:
    """A collective, a send or a receive that an engine has been asked for."""

    @property
    def _hooks(self) -> Any:
        """Those of its engine."""

    def wait(self, timeout: Any = None) -> bool: ...
    def is_completed(self) -> bool: ...
    def exception(self) -> BaseException | None: ...
    def _await(self, seconds: float | None, /) -> bool:
        """Wait, without raising the request's error. Returns whether it was done in time."""

    def _results(self) -> list[Any]:
        """The arrays that the request writes, or what its task has returned."""

    def _add_callback(self, callback: Callable[[], object], /) -> bool:
        """Have the background thread call it when the request is done; False if that is now."""

@final
class Engine(Generic[_W]):
    """One rank's collectives and messages in one group. Any thread may use it.

    The memory starts as zeros, and holds `board_bytes`, then `rings_bytes`, then a bulk ring for
    each ordered pair of ranks. Each ring is reserved in the file `fd` before its first use.
    An `external` engine shares no memory, and leaves all transport to its hooks.

    `checks` convert unusual arguments and raise for wrong ones. `hooks` do the rest of what needs
    Python, and are never called under the engine's lock:

    check(awaited, waited) -> seconds until the next check
        Called while a wait drags on, and when a rank leaves or dies. To give up, call `end`.
        `awaited` may be None. `waited` is 0 if the wait has a time limit of its own.
    failure() -> exception
        Why the engine has ended, for a request that was aborted or refused.
    explain(request), explain_message(request) -> exception
        The ranks' calls differ, or a send has found no memory for its ring. The first may use
        `swap`.
    carry(request) -> exception or None
        Move the `pieces` of a collective, if they are below `external_below` or the engine is
        external. It may use `swap`.
    send_payload(request), fetch_payload(request)
        The same for a message. The second passes the payload to `deliver`.
    transfer(request)
        An external engine has started a message. Call `deliver` once a send has gone, and
        `inject` for each message that comes.
    refuse_to_wait(request, seconds)
        Raise, because the timeout of a `wait` has run out.
    disconnect()
        Called by an `external` engine that an interrupted call has ended, to tell the other ranks.
    start_thread()
        Start a thread that calls `serve`.
    trace(request, error)
        Called by a `traced` engine for each request that is done.

    A root or a peer is given as a global rank and a group rank, one of which is None. With
    `async_op` a call returns a `work_type`; otherwise it waits. A timeout counts from the call.
    """

    def __new__(
        cls,
        memory: Any,
        rank: int,
        global_ranks: tuple[int, ...],
        hooks: Any,
        checks: Any,
        mailbox_bytes: int,
        slot_bytes: int,
        *,
        work_type: type[_W] = ...,
        eager_bytes: int = 0,
        bulk_bytes: int = 0,
        eager_limit: int = 0,
        fd: int = ...,
        external_below: int = 0,
        slice_from: int = ...,
        stream_from: int = ...,
        oversubscribed: bool = False,
        first_round: int = 0,
        traced: bool = False,
        external: bool = False,
        direct_from: int = ...,
        kernel_from: int = ...,
        fan_in: int = 0,
    ) -> Engine[_W]: ...
    @property
    def ended(self) -> bool: ...
    @property
    def collectives_started(self) -> int: ...
    @property
    def messages_started(self) -> int: ...

    # Collectives
    def barrier(self, async_op: bool, timeout: float | None = None, /) -> _W | None: ...
    def broadcast(
        self,
        array: Any,
        src: _Rank,
        group_src: _Rank,
        async_op: bool,
        timeout: float | None = None,
        /,
    ) -> _W | None: ...
    def all_reduce(
        self, array: Any, op: Any, async_op: bool, timeout: float | None = None, /
    ) -> _W | None: ...
    def reduce(
        self,
        array: Any,
        op: Any,
        dst: _Rank,
        group_dst: _Rank,
        async_op: bool,
        timeout: float | None = None,
        /,
    ) -> _W | None: ...
    def all_gather(
        self, outputs: Any, input: Any, async_op: bool, timeout: float | None = None, /
    ) -> _W | None: ...
    def all_gather_single(
        self, output: Any, input: Any, async_op: bool, timeout: float | None = None, /
    ) -> _W | None: ...
    def gather(
        self,
        outputs: Any,
        input: Any,
        dst: _Rank,
        group_dst: _Rank,
        async_op: bool,
        timeout: float | None = None,
        /,
    ) -> _W | None: ...
    def scatter(
        self,
        output: Any,
        inputs: Any,
        src: _Rank,
        group_src: _Rank,
        async_op: bool,
        timeout: float | None = None,
        /,
    ) -> _W | None: ...
    def reduce_scatter(
        self, output: Any, inputs: Any, op: Any, async_op: bool, timeout: float | None = None, /
    ) -> _W | None: ...
    def reduce_scatter_single(
        self, output: Any, input: Any, op: Any, async_op: bool, timeout: float | None = None, /
    ) -> _W | None: ...
    def all_to_all(
        self, outputs: Any, inputs: Any, async_op: bool, timeout: float | None = None, /
    ) -> _W | None: ...
    def all_to_all_single(
        self,
        output: Any,
        input: Any,
        output_sizes: Any,
        input_sizes: Any,
        async_op: bool,
        timeout: float | None = None,
        /,
    ) -> _W | None: ...
    def run_task(
        self,
        operation: str,
        task: Callable[[], Any],
        async_op: bool,
        timeout: float | None = None,
        /,
    ) -> Any:
        """Call `task` at this place in the order of collectives; those that it starts run at once.

        It should return an exception that every rank meets alike. One that it raises ends the
        engine, since this rank may then be out of step.
        """

    def all_gather_bytes(
        self,
        operation: str,
        string: bytes,
        more: bool,
        then: Callable[[list[bytes]], Any] | None,
        /,
    ) -> Any:
        """Every rank's string, each up to a mailbox long, in one round.

        If any rank has `more`, all go on to run `then(strings)` as a task, and return its result.
        """

    def all_gather_plain(
        self, operation: str, value: object, root: _Rank, then: Callable[[list[bytes]], Any], /
    ) -> Any:
        """`all_gather_bytes` of a plain value. With a `root`, only that group rank sends one.

        Returns None, having done nothing, if this rank's value is not plain or is too long. Returns
        a tuple of the senders' values if all are plain, and otherwise as `all_gather_bytes`.
        """

    def swap(self, string: bytes, /) -> list[bytes]:
        """The same without any check, for hooks to use inside a collective."""

    # Messages
    def send(self, array: Any, dst: _Rank, group_dst: _Rank, tag: int, /) -> None: ...
    def recv(self, array: Any, src: _Rank, group_src: _Rank, tag: int | None, /) -> int:
        """Returns the sender's global rank."""

    def isend(self, array: Any, dst: _Rank, group_dst: _Rank, tag: int, /) -> _W: ...
    def irecv(self, array: Any, src: _Rank, group_src: _Rank, tag: int | None, /) -> _W: ...
    def prepare(self, sends: bool, array: Any, peer: _Rank, group_peer: _Rank, tag: int, /) -> _W:
        """Check an `isend` or an `irecv`, and leave starting it to `start`."""

    def start(self, request: _W, /) -> _W: ...
    def send_bytes(self, data: Any, group_dst: int, tag: int, /) -> None:
        """Unlike `send`, this takes negative tags."""

    def recv_bytes(self, group_src: _Rank, tag: int | None, /) -> tuple[int, NDArray[uint8]]:
        """The sender's group rank, and a message of any length."""

    def probe(
        self, group_src: _Rank, tag: int | None, seconds: float | None, /
    ) -> tuple[int, int] | None:
        """The group rank and tag of a message that a receive would get, or None if time ran out."""

    def await_any(self, requests: tuple[Request, ...], seconds: float | None, /) -> bool:
        """Wait until one of this engine's requests is done. Returns whether that was in time."""

    def deliver(self, request: Request, payload: Any = ..., /) -> None: ...
    def inject(self, source: int, tag: int, dtype: int, item_size: int, payload: Any, /) -> None:
        """Match a message that has reached an external engine."""

    # Progress
    def poll(self) -> bool:
        """Move a few chunks if that needs no waiting. Returns whether more might move."""

    def drain(self, seconds: float, /) -> bool:
        """Wait for every collective and send, unless this thread is inside one. False if late."""

    def serve(self) -> None:
        """Be the background thread, until the engine has ended or has been idle for a while."""

    def end(self) -> None:
        """Abort every request, refuse later ones, and tell the other ranks.

        A blocking receive or a probe still finds the messages that have been sent by then.
        """

    def close(self) -> bool:
        """End, and let go of the memory. False if that must wait for a call to return."""

    def disown(self) -> None:
        """In a forked child: refuse every call, and touch nothing that the parent uses."""

    # For finding out why a wait drags on
    def left(self) -> list[int]: ...
    def died(self) -> list[int]:
        """The ranks whose death the kernel has reported."""

    def write_record(self, record: bytes, /) -> None:
        """Leave up to 504 bytes for the others to read once this rank has left or died."""

    def read_record(self, rank: int, /) -> bytes: ...
    def head(self) -> tuple[Request, list[int], float] | None:
        """The first collective in the queue, the ranks that it waits for, and for how long."""

    def collectives(self) -> list[Request]: ...
    def messages(self) -> list[Request]:
        """These two list the requests that are not done."""

    def unexpected(self, source: _Rank, /) -> list[tuple[int, int]]:
        """The source and tag of the first few messages that no receive has asked for."""

    def try_kernel(self) -> bool:
        """Whether `process_vm_readv` works on the next rank. The engine uses it only after this.

        Call it when every rank has made its engine, and before any request.
        """

    def carried(self) -> tuple[tuple[int, int], ...]:
        """Calls and their bytes: by `carry`, mailboxes, slots, arenas and the kernel.

        The first three count collectives only, and the last two count sends as well.
        """
