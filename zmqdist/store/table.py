"""What a store holds and what each request does to it. No I/O, no threads, no clock."""

import re
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from zmqdist.errors import DistStoreError, QueueEmptyError
from zmqdist.store.barrier import Barrier
from zmqdist.store.protocol import (
    LONGEST_MESSAGE,
    LONGEST_VALUE,
    Request,
    StoreTimeoutError,
    check_size,
    shown,
)

_NUMBER = re.compile(rb"\s*[-+]?[0-9]{1,19}\s*")


class Blocked(NamedTuple):
    """The request cannot be answered until `key` has changed. Nothing was done."""

    key: str
    reason: Callable[[], str]

    def timed_out(self, seconds: float) -> StoreTimeoutError:
        return StoreTimeoutError(f"timeout after {seconds:g} s waiting for {self.reason()}")


def checked_sum(key: str, value: bytes, amount: int) -> int:
    if not _NUMBER.fullmatch(value):
        raise DistStoreError(f"cannot add to {key!r}: it holds {value[:40]!r}, not a number")
    total = int(value) + amount
    if not -(2**63) <= total < 2**63:
        raise DistStoreError(f"cannot add to {key!r}: {total} does not fit in 64 bits")
    return total


class Table:
    def __init__(self, on_change: Callable[[str], object] = lambda key: None) -> None:
        self._values: dict[str, bytes] = {}
        self._queues: dict[str, deque[bytes]] = {}
        self._barriers: dict[str, Barrier] = {}
        self._changed = on_change

    def apply(self, request: Request) -> Any:
        """The result, or `Blocked`. A request that raises has changed nothing."""
        operation = _OPERATIONS.get(request.op)
        if operation is None:
            raise DistStoreError(f"unknown operation {request.op[:40]!r}")
        keys = len(request.keys) if operation.keys is None else operation.keys
        extra_values = len(request.values) - keys * operation.values_per_key
        if len(request.keys) != keys or not 0 <= extra_values <= operation.optional_values:
            raise DistStoreError(f"wrong number of keys or values for {request.op!r}")
        return operation.run(self, request)

    def barrier(self, key: str) -> Barrier:
        return self._barriers.get(key) or Barrier()

    def put_back(self, key: str, value: bytes) -> None:
        """Undo a `queue_pop` whose caller is no longer there."""
        self._queues.setdefault(key, deque()).appendleft(value)
        self._changed(key)

    def _write(self, key: str, value: bytes) -> None:
        self._changed(key)  # first, so that no interrupt can leave a change unannounced
        self._values[key] = value

    def _set(self, request: Request) -> None:
        for key, value in zip(request.keys, request.values, strict=True):
            self._write(key, value)

    def _wait(self, request: Request) -> Blocked | None:
        """`request.number` records the missing key, so that a retry starts from there."""
        values, keys = self._values, request.keys
        for position in range(request.number, request.number + len(keys)):
            if (key := keys[position % len(keys)]) not in values:
                request.number = position % len(keys)
                return Blocked(
                    key, lambda: "the keys " + shown([k for k in keys if k not in values])
                )
        return None

    def _get(self, request: Request) -> Blocked | list[bytes]:
        if len(request.keys) == 1 and (value := self._values.get(request.keys[0])) is not None:
            return [value]  # one value is always small enough for a reply
        if blocked := self._wait(request):
            return blocked
        values = [self._values[key] for key in request.keys]
        check_size("a reply", sum(map(len, values)), LONGEST_MESSAGE, DistStoreError)
        return values

    def _check(self, request: Request) -> bool:
        return self._wait(request) is None

    def _append(self, request: Request) -> None:
        key, more = request.keys[0], request.values[0]
        value = self._values.get(key, b"")
        check_size(f"a value for {key!r}", len(value) + len(more), LONGEST_VALUE, DistStoreError)
        self._write(key, value + more)

    def _add(self, request: Request) -> int:
        key = request.keys[0]
        total = checked_sum(key, self._values.get(key, b"0"), request.number)
        self._write(key, b"%d" % total)
        return total

    def _compare_set(self, request: Request) -> bytes:
        key, (expected, desired) = request.keys[0], request.values
        if self._values.get(key, b"") == expected:
            self._write(key, desired)
        return self._values.get(key, expected)

    def _delete_key(self, request: Request) -> bool:
        return self._values.pop(request.keys[0], None) is not None

    def _list_keys(self, request: Request) -> list[str]:
        prefix = request.keys[0]
        return [key.removeprefix(prefix) for key in self._values if key.startswith(prefix)]

    def _num_keys(self, request: Request) -> int:
        return len(self._list_keys(request) if request.keys[0] else self._values)

    def _queue_push(self, request: Request) -> None:
        self._changed(request.keys[0])
        self._queues.setdefault(request.keys[0], deque()).append(request.values[0])

    def _queue_pop(self, request: Request) -> Blocked | bytes:
        key, may_block = request.keys[0], request.number
        queue = self._queues.get(key)
        if not queue:
            if may_block:
                return Blocked(key, lambda: f"an item in the queue {key!r}")
            raise QueueEmptyError(f"the queue {key!r} is empty")
        if len(queue) == 1:
            del self._queues[key]
        return queue.popleft()

    def _queue_len(self, request: Request) -> int:
        return len(self._queues.get(request.keys[0], ()))

    def _arrive(self, request: Request) -> int:
        key = request.keys[0]
        barrier = self._barriers.setdefault(key, Barrier())
        if barrier.depends_on_callers(request):
            self._changed(key)
        return barrier.arrive(request)

    def _pass(self, request: Request) -> Blocked | None:
        key = request.keys[0]
        barrier = self.barrier(key)
        if barrier.passed < request.number:
            return Blocked(key, lambda: barrier.absent(key))
        return None

    def _leave(self, request: Request) -> bool:
        return self.barrier(request.keys[0]).leave(request)


class _Operation(NamedTuple):
    run: Callable[[Table, Request], Any]
    keys: int | None  # None for any number
    values_per_key: int
    writes: bool
    optional_values: int = 0


_OPERATIONS = {
    "set": _Operation(Table._set, None, 1, True),
    "get": _Operation(Table._get, None, 0, False),
    "wait": _Operation(Table._wait, None, 0, False),
    "check": _Operation(Table._check, None, 0, False),
    "append": _Operation(Table._append, 1, 1, True),
    "add": _Operation(Table._add, 1, 0, True),
    "compare_set": _Operation(Table._compare_set, 1, 2, True),
    "delete_key": _Operation(Table._delete_key, 1, 0, True),
    "list_keys": _Operation(Table._list_keys, 1, 0, False),
    "num_keys": _Operation(Table._num_keys, 1, 0, False),
    "queue_push": _Operation(Table._queue_push, 1, 1, True),
    "queue_pop": _Operation(Table._queue_pop, 1, 0, True),
    "queue_len": _Operation(Table._queue_len, 1, 0, False),
    "arrive": _Operation(Table._arrive, 1, 0, True, optional_values=1),
    "pass": _Operation(Table._pass, 1, 0, False, optional_values=1),
    "leave": _Operation(Table._leave, 1, 1, True),
}
WRITES = frozenset(name for name, operation in _OPERATIONS.items() if operation.writes)
