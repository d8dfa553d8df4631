"""Somebody else's store, such as torch's, behind our methods and errors."""

import contextlib
import os
import time
from collections.abc import Callable
from typing import Any

import msgspec

from zmqdist.base import clock
from zmqdist.base.units import to_seconds
from zmqdist.errors import DistNetworkError, DistStoreError, QueueEmptyError
from zmqdist.store.barrier import Barrier
from zmqdist.store.base import DEFAULT_TIMEOUT, Store
from zmqdist.store.protocol import Request, shown
from zmqdist.store.table import Blocked, checked_sum

_ERRORS = {kind.__name__: kind for kind in (DistNetworkError, DistStoreError, QueueEmptyError)}
_LONGEST_PAUSE = 0.01
_UNCONFIRMED = ("set", "append", "queue_push")  # torch returns before its server has done these
_BARRIERS = "zmqdist/barriers/"  # keeps them apart from values
_CALLERS_FOR_A_PAUSE = 8  # looking at a barrier costs more with each caller
_LEAST_CHANGE_SECONDS = 1.0  # other callers may get in first for longer than a very short timeout


def adapt(store: Any) -> Store:
    if isinstance(store, Store) and type(store)._execute is not Store._execute:
        return store
    if not all(hasattr(store, method) for method in ("set", "get", "add", "check", "compare_set")):
        raise TypeError(f"expected a store, not {type(store).__name__}")
    return _ForeignStore(store)


class _ForeignStore(Store):
    """It waits by polling, because torch's own waits ignore Ctrl-C and log every timeout."""

    def __init__(self, store: Any) -> None:
        self._store = store
        self._seconds = to_seconds(getattr(store, "timeout", DEFAULT_TIMEOUT))

    def _execute(self, request: Request) -> Any:
        try:
            result = self._translate(request)
            if request.op in _UNCONFIRMED:
                self._store.check(request.keys)
            return result
        except RuntimeError as error:
            ours = _ERRORS.get(type(error).__name__)
            if ours is None or isinstance(error, ours):
                raise
            raise ours(str(error)) from error

    def _translate(self, request: Request) -> Any:
        store, keys = self._store, request.keys
        match request.op:
            case "set":
                for key, value in zip(keys, request.values, strict=True):
                    store.set(key, value)
            case "wait" | "get":
                _poll(
                    lambda: store.check(keys),
                    lambda: "the keys " + shown([key for key in keys if not store.check([key])]),
                    request.timeout,
                )
                return [store.get(key) for key in keys] if request.op == "get" else None
            case "check":
                return store.check(keys)
            case "add":
                if store.check(keys):  # torch's server drops a client that adds to a non-number
                    checked_sum(keys[0], store.get(keys[0]), request.number)
                return store.add(keys[0], request.number)
            case "append" if not hasattr(store, "append"):
                _append_by_compare_set(store, keys[0], request.values[0])
            case "list_keys" | "num_keys":
                found = [
                    k.removeprefix(keys[0]) for k in store.list_keys() if k.startswith(keys[0])
                ]
                return found if request.op == "list_keys" else len(found)
            case "queue_pop":
                return self._pop(request) if request.number else store.queue_pop(keys[0], False)
            case "arrive" | "leave":
                return self._change_barrier(request)
            case "pass":
                _poll(
                    lambda: self._barrier(keys[0])[1].passed >= request.number,
                    lambda: self._barrier(keys[0])[1].absent(keys[0]),
                    request.timeout,
                    _LONGEST_PAUSE * max(1, self._barrier(keys[0])[1].size / _CALLERS_FOR_A_PAUSE),
                )
            case _:
                return getattr(store, request.op)(keys[0], *request.values)
        return None

    def _barrier(self, key: str) -> tuple[bytes, Barrier]:
        """The value that holds a barrier, and the barrier."""
        if not self._store.check([_BARRIERS + key]):
            return b"", Barrier()
        value = self._store.get(_BARRIERS + key)
        return value, msgspec.msgpack.decode(value, type=tuple[Barrier, bytes])[0]

    def _change_barrier(self, request: Request) -> int:
        key, result = request.keys[0], 0

        def changed() -> bool:
            nonlocal result
            old, barrier = self._barrier(key)
            if request.op == "leave":
                result = barrier.leave(request)
            else:
                for departure in barrier.departures_before(request):
                    barrier.leave(departure)
                result = barrier.arrive(request)
            # The random bytes tell this write from an equal one by another caller.
            new = msgspec.msgpack.encode((barrier, os.urandom(8)))
            return bool(self._store.compare_set(_BARRIERS + key, old, new) == new)

        seconds = max(request.timeout, _LEAST_CHANGE_SECONDS)
        _poll(changed, lambda: f"a turn to {request.op} at the barrier {key!r}", seconds)
        return result

    def _pop(self, request: Request) -> bytes:
        key, items = request.keys[0], []

        def popped() -> bool:
            with contextlib.suppress(QueueEmptyError):
                items.append(self._execute(Request("queue_pop", [key])))
            return bool(items)

        _poll(popped, lambda: f"an item in the queue {key!r}", request.timeout)
        return bytes(items[0])


def _append_by_compare_set(store: Any, key: str, more: bytes) -> None:
    old = b""
    while (found := store.compare_set(key, old, old + more)) != old + more:
        old = found


def _poll(
    ready: Callable[[], bool],
    reason: Callable[[], str],
    seconds: float,
    longest_pause: float = _LONGEST_PAUSE,
) -> None:
    start = clock.monotonic()
    while not ready():
        waited = clock.monotonic() - start
        if waited >= seconds:
            raise Blocked("", reason).timed_out(seconds)
        time.sleep(min(waited, longest_pause))
