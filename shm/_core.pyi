from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from types import EllipsisType
from typing import Any, Final, Generic, TypeVar, final, type_check_only

from numpy import uint8
from numpy.typing import NDArray
from typing_extensions import Self, disjoint_base

from shm.boundary import Checks, Hooks, Settings

_W = TypeVar("_W", bound=Request)
_Rank = int | None
_ObjectTag = int | EllipsisType

JOURNAL_BYTES: Final[int]
LONGEST_RECORD: Final[int]
MAX_RANKS: Final[int]
PROC_NULL: Final[int]
FREE: Final[int]
LENT: Final[int]
RETIRED: Final[int]

callback_scope: ContextVar[Any]
"""None, or an object whose `admit(request)` is called before each collective starts. That may raise
to refuse it. It returns True inside a callback of one of that engine's collectives, where it does
not count as the latest; None inside any other callback; and otherwise False."""

def segment_bytes(settings: Settings, /) -> tuple[int, int, int, int, int]:
    """In an engine's memory: where the slots start and end, the same for the eager rings, and the
    whole length. What lies before and between those two must be reserved, and the slots too."""

def copy(to: Any, source: Any, streaming: bool = False, /) -> None:
    """Copy between contiguous buffers that do not overlap, without the GIL."""

def reduce(op: int, element: int, out: Any, rows: Any, /) -> bool:
    """Combine the rows, each as long as `out`. False if `op` has no meaning for the element."""

def sleep_on(word: Any, expected: int, seconds: float, /) -> None:
    """Sleep until `wake`, unless the buffer's first 32 bits differ from `expected`."""

def wake(word: Any, /) -> None: ...
def choose_vectors(portable: bool, /) -> None: ...
def vector_level() -> str:
    """The copy and reduce loops in use: "avx2", "neon" or "portable"."""

def adopt_arena(memory: Any, fd: int, /) -> None:
    """Let peers reach arrays in this mapping of the file `fd`. Both must last for ever."""

def reserve(fd: int, offset: int, length: int, /) -> None:
    """As `os.posix_fallocate`, but it makes progress however often signals interrupt it."""

def may_be_shared(value: Any, view: NDArray[Any], /) -> bool:
    """False if the array or tensor that `view` shows is sure to be in private memory."""

def encode_plain(value: object, /) -> bytes | None:
    """A plain value in marshal's format, and None for any other."""

def are_constants(values: list[Any] | tuple[Any, ...], /) -> bool:
    """Whether each is None, or exactly a bool, an int, a float, a str or a bytes."""

def is_plain(value: object, /) -> bool:
    """Whether it is a small tree of built-in values, for which plain `pickle` is enough."""

def move_memory(donor: Any, tensor: Any, /) -> bool:
    """Give a new tensor the memory of another, whose storage has the same size. It stays resizable.

    False, with nothing changed, if this torch's storages are not as expected.
    """

def await_any(requests: list[Any], seconds: float, /) -> int:
    """Wait until one of them is done, and return the index of the first that is.

    Returns -1 if the time ran out, and -2 at once if none is done and they have several engines.
    """

def details(request: Request, /) -> tuple[bool, dict[str, Any], dict[str, Any]]:
    """The fields of the classes in requests.py."""

def pieces(request: Request, /) -> tuple[list[NDArray[uint8]], list[NDArray[uint8]]]:
    """Views of what a pending collective sends to each rank, and where it puts what it gets.

    A reduction has only this rank's own receive. A send has its payload as the only piece.
    """

@final
class Mapping:
    """The start of a file, as a buffer. Unlike an `mmap.mmap`, it holds no descriptor.

    If it is not `shared`, a write copies its page, and reaches neither the file nor other mappings.
    """

    def __new__(
        cls, fd: int, size: int, *, writable: bool = True, shared: bool = True
    ) -> Mapping: ...
    @type_check_only
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def is_unwritten(self) -> bool:
        """Whether no page of a mapping that is not `shared` has been copied. False if unknown."""

@final
class LoanSegment:
    """One end of a segment that is lent, as a buffer; see csrc/python/loan.h.

    A `borrowed` one goes from LENT to FREE when its last view is released.
    """

    state: int
    """FREE, LENT or RETIRED. It is kept in the buffer's first four bytes."""

    def __new__(cls, fd: int, size: int, borrowed: bool) -> LoanSegment: ...
    @type_check_only
    def __buffer__(self, flags: int, /) -> memoryview: ...
    @property
    def size(self) -> int: ...
    @property
    def views(self) -> int: ...

@final
class Word:
    """An atomic 64-bit integer at the start of a buffer."""

    def __new__(cls, memory: Any, /) -> Word: ...
    def load(self) -> int: ...
    def fetch_add(self, n: int, /) -> int: ...

@disjoint_base
class Mutex:
    """A lock at the start of a buffer. If it is taken, `with` calls the subclass's `acquire`."""

    def __new__(cls, memory: Any, engine: Engine[Any], /) -> Self: ...
    def __enter__(self) -> bool: ...
    def __exit__(self, *args: object) -> None: ...
    def release(self) -> None: ...
    def _take(self, seconds: float, /) -> bool:
        """Sleep at most once, for at most so long. Returns whether the lock was taken."""

    @property
    def _holder(self) -> int:
        """A group rank, or -1."""

    @property
    def _is_mine(self) -> bool:
        """Whether this thread holds it."""

@final
class Entry:
    """Calls a method of `world.engine` with the `passed` parameters, or else calls `function`.

    `names` and `defaults` are the function's, and so many of its parameters are `positional`.
    """

    def __new__(
        cls,
        function: Callable[..., Any],
        world: object,
        names: tuple[str, ...],
        positional: int,
        defaults: tuple[Any, ...],
        method: str,
        passed: tuple[str, ...],
        /,
    ) -> Entry: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def __get__(self, instance: object, owner: type | None = None, /) -> Any: ...
    @staticmethod
    def set_call_method(function: Callable[..., Any], /) -> None:
        """Set `Entry.__call__`, for tools that read it. Calls do not go through it."""

@final
class Journal:
    """A mapping of a file of JOURNAL_BYTES; see csrc/python/journal.h."""

    is_loading: bool
    """The worker is unpickling, which may import modules."""
    order: bytes
    """Up to LONGEST_RECORD bytes for the worker, which its first record overwrites."""

    def __new__(cls, fd: int) -> Journal: ...
    @property
    def started(self) -> int: ...
    def open(self, count: int, /) -> None:
        """Empty it, for a batch of so many tasks."""

    def take_back(self) -> int:
        """Let no further task start. Returns how many have."""

    def read(self, offset: int, /) -> bytes:
        """The records that follow so many bytes."""

    @staticmethod
    def decode(records: bytes, decode_other: Callable[[bytes], Any], /) -> list[Any]:
        """The value of each record. The function gets those that `encode_other` has made."""

    def run(self, calls: Iterator[Any], encode_other: Callable[[Any], bytes], /) -> None:
        """Claim a task and `write` the iterator's next value, for as long as there are tasks.

        If the iterator raises, `write` an outcome for that task, and then call this again.
        """

    def write(self, value: object, encode_other: Callable[[Any], bytes], /) -> None:
        """The function gets a value that is not plain, and returns up to LONGEST_RECORD bytes.

        The first of those must not be a printable character, with or without its highest bit.
        """

@disjoint_base
class Request:
    """A collective, a send or a receive that an engine has been asked for."""

    @property
    def _hooks(self) -> Any:
        """Those of its engine."""

    @property
    def _is_message(self) -> bool: ...
    @property
    def _is_latest(self) -> bool:
        """Whether this is the last collective that its engine was asked for outside a callback."""

    def wait(self, timeout: Any = None) -> bool: ...
    def is_completed(self) -> bool: ...
    def exception(self) -> BaseException | None: ...
    def _await(self, seconds: float | None, /) -> bool:
        """Wait, without raising the request's error. Returns whether it was done in time."""

    def _results(self) -> Any:
        """A list of the arrays that the request writes, or what its task has returned.

        For an object's message it is a tuple, as from `recv_object`.
        """

    def _add_callback(self, callback: Callable[[], object], /) -> bool:
        """Have the background thread call it when the request is done; False if that is now."""

@final
class Engine(Generic[_W]):
    """One rank's collectives and messages in one group. Any thread may use it.

    The memory starts as zeros, and holds `segment_bytes`.

    A root or a peer is given as a global rank and a group rank, one of which is None. With
    `async_op` a call returns a `work_type`; otherwise it waits. A timeout counts from the call.
    """

    def __new__(
        cls,
        memory: Any,
        settings: Settings,
        hooks: Hooks[Request],
        checks: Checks,
        work_type: type[_W],
    ) -> Engine[_W]: ...
    @property
    def ended(self) -> bool: ...
    @property
    def reads_through_kernel(self) -> bool: ...
    @property
    def rounds(self) -> int: ...
    @property
    def bytes_from_other_nodes(self) -> int:
        """What this rank has read from the slots and mailboxes of ranks on other NUMA nodes."""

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
    def scan(
        self, array: Any, op: Any, exclusive: bool, async_op: bool, timeout: float | None = None, /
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

    def exchange_plain(self, route: tuple[Any, ...], value: object, /) -> Any:
        """`all_gather_bytes` of a plain value, for a `Route` of object_exchange.py.

        Returns None, having done nothing, if this rank's value is not plain or is too long. Returns
        a tuple of the values that this rank gets if all are plain, and otherwise every string.
        """

    def swap(self, string: bytes, /) -> list[bytes]:
        """The same without any check, for hooks to use inside a collective."""

    # Messages
    def send(self, array: Any, dst: _Rank, group_dst: _Rank, tag: int, /) -> None: ...
    def recv(self, array: Any, src: _Rank, group_src: _Rank, tag: int | None, /) -> int:
        """Returns the sender's global rank."""

    def sendrecv(self, sent: Any, dst: int, received: Any, src: _Rank, tag: int, /) -> int: ...
    def isend_object(self, data: bytes, dst: _Rank, group_dst: _Rank, tag: int, /) -> _W: ...
    def irecv_object(self, src: _Rank, group_src: _Rank, tag: int | None, /) -> _W: ...
    def isend(self, array: Any, dst: _Rank, group_dst: _Rank, tag: int, /) -> _W: ...
    def irecv(self, array: Any, src: _Rank, group_src: _Rank, tag: int | None, /) -> _W: ...
    def prepare(self, sends: bool, array: Any, peer: _Rank, group_peer: _Rank, tag: int, /) -> _W:
        """Check an `isend` or an `irecv`, and leave starting it to `start`."""

    def start(self, request: _W, /) -> _W: ...
    def send_object(
        self, data: bytes | Iterable[Any], dst: _Rank, group_dst: _Rank, tag: _ObjectTag, /
    ) -> None:
        """Send bytes, or several buffers as one message. The tag `...` is one of its own."""

    def recv_object(
        self, src: _Rank, group_src: _Rank, tag: _ObjectTag | None, taken: list[Request], /
    ) -> tuple[int, Any]:
        """The sender's global rank, and a plain value or else an array of the message's bytes.

        The request goes into `taken`.
        """

    def put_back(self, request: Request, /) -> None:
        """If such a request has taken a message, have the next receive find that again."""

    def probe(
        self, src: _Rank, group_src: _Rank, tag: int | None, seconds: float | None, /
    ) -> tuple[int, int, int, int, int] | None:
        """Of a message that a receive would get: the sender's global rank, the tag, the bytes, the
        dtype's code, and an item's bytes. None if time ran out."""

    def deliver(self, request: Request, payload: Any = ..., /) -> None: ...
    def inject(self, source: int, tag: int, dtype: int, item_size: int, payload: Any, /) -> None:
        """Match a message that has reached an engine that spans hosts."""

    # Progress
    def poll(self) -> bool:
        """Move a few chunks if that needs no waiting. Returns whether more might move."""

    def drain(self, seconds: float, /) -> bool:
        """Wait for every collective, unless this thread is inside a call. False if late."""

    def flush(self, seconds: float, /) -> bool:
        """The same for every send. Ranks that wait then take in any amount from this one."""

    def drop_sends(self, group_dst: int, /) -> None: ...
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
    def left(self) -> list[int]:
        """The ranks that have left, or that only stay to finish sends to other ranks."""

    def died(self) -> list[int]:
        """The ranks whose death the kernel has reported."""

    def write_record(self, record: bytes, /) -> None:
        """Leave up to 504 bytes for the others to read once this rank has left or died."""

    def read_record(self, rank: int, /) -> bytes: ...
    def head(self) -> tuple[Request, list[int], float] | None:
        """The first collective in the queue, the ranks that it waits for, and for how long."""

    def queued(self) -> list[Request]:
        """Of the collectives that have not begun: the first, and that with the soonest deadline."""

    def messages(self) -> list[Request]:
        """For each peer, the first send and the first receive that still need that rank."""

    def unexpected(self, source: _Rank, /) -> list[tuple[int, int]]:
        """The source and tag of the first few messages that no receive has asked for."""

    def try_kernel(self) -> None:
        """Set `reads_through_kernel`, by trying `process_vm_readv` on the next rank.

        Call it when every rank has made its engine, and before any request.
        """

    def carried(self) -> tuple[tuple[int, int], ...]:
        """Calls and their bytes: by `carry`, mailboxes, slots, arenas and the kernel.

        The first three count collectives only, and the last two count sends as well.
        """
