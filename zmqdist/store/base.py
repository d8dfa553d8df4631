"""The methods that every store has. Each kind supplies only the way a request is carried out."""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Iterable
from datetime import timedelta
from typing import Any, TypeVar

from zmqdist.base.units import Timeout, to_seconds
from zmqdist.store.protocol import Request, check_sizes

DEFAULT_TIMEOUT = 300.0
Text = str | bytes
AnyStore = TypeVar("AnyStore", bound="Store")


class Store:
    """Keys and values shared between processes. Safe to use from several threads.

    Keys and values go in as `str` or `bytes`; values come out as `bytes`::

        store.set("epoch", "3")
        store.get("epoch")  # b"3", as soon as anybody has set it
    """

    _seconds = DEFAULT_TIMEOUT
    _is_clone = False

    def set(self, key: Text, value: Text) -> None:
        self._call("set", [_key(key)], [_value(value)])

    def get(self, key: Text) -> bytes:
        """Block until the key is there; `DistStoreError` after the store's timeout."""
        value: bytes = self._call("get", [_key(key)], [])[0]
        return value

    def multi_set(self, keys: Iterable[Text], values: Iterable[Text]) -> None:
        names, contents = _keys(keys), [_value(value) for value in _listed(values, "values")]
        if len(names) != len(contents):
            raise ValueError(f"multi_set got {len(names)} keys but {len(contents)} values")
        self._call("set", names, contents)

    def multi_get(self, keys: Iterable[Text]) -> list[bytes]:
        return list(self._call("get", _keys(keys), []))

    def append(self, key: Text, value: Text) -> None:
        self._call("append", [_key(key)], [_value(value)])

    def add(self, key: Text, amount: int) -> int:
        """Add to a counter that is kept as decimal text and starts at 0; return the sum."""
        amount = operator.index(amount)
        if not -(2**63) <= amount < 2**63:
            raise ValueError(f"the amount {amount} does not fit in 64 bits")
        return int(self._call("add", [_key(key)], [], amount))

    def compare_set(self, key: Text, expected_value: Text, desired_value: Text) -> bytes:
        """Write if the key holds `expected_value` (empty, if missing); return the value afterwards.

        For a key that stays missing, that is `expected_value`.
        """
        values = [_value(expected_value), _value(desired_value)]
        return bytes(self._call("compare_set", [_key(key)], values))

    def wait(self, keys: Iterable[Text], timeout: Timeout | None = None) -> None:
        """Block until all the keys are there; `DistStoreError` lists those that are not."""
        self._call("wait", _keys(keys), [], timeout=timeout)

    def check(self, keys: Iterable[Text]) -> bool:
        return bool(self._call("check", _keys(keys), []))

    def delete_key(self, key: Text) -> bool:
        """True if the key existed."""
        return bool(self._call("delete_key", [_key(key)], []))

    def num_keys(self) -> int:
        return int(self._call("num_keys", [""], []))

    def list_keys(self) -> list[str]:
        return list(self._call("list_keys", [""], []))

    def queue_push(self, key: Text, value: Text) -> None:
        """Queues are first in, first out, and apart from values with the same key."""
        self._call("queue_push", [_key(key)], [_value(value)])

    def queue_pop(self, key: Text, block: bool = True) -> bytes:
        """Without `block`, an empty queue raises `QueueEmptyError`."""
        return bytes(self._call("queue_pop", [_key(key)], [], int(bool(block))))

    def queue_len(self, key: Text) -> int:
        return int(self._call("queue_len", [_key(key)], []))

    def barrier(self, key: Text, world_size: int, timeout: Timeout | None = None) -> None:
        """Block until `world_size` callers have come with this key, which may be used again."""
        if not 0 < operator.index(world_size) < 2**31:
            raise ValueError(f"world_size must be at least 1 and below 2**31, not {world_size}")
        full_count = self._call("arrive", [_key(key)], [], operator.index(world_size), timeout)
        self._call("pass", [_key(key)], [], full_count, timeout)

    @property
    def timeout(self) -> timedelta:
        """How long a read may block. Zero means no limit."""
        return timedelta(seconds=0 if math.isinf(self._seconds) else self._seconds)

    def set_timeout(self, timeout: Timeout) -> None:
        self._seconds = to_seconds(timeout)

    def clone(self: AnyStore) -> AnyStore:
        """Another handle on the same contents, with a timeout of its own. Closing it is a no-op."""
        twin = copy.copy(self)
        twin._is_clone = True
        return twin

    def close(self) -> None:
        """Let go now, rather than when the store is collected or the process ends."""

    def __enter__(self: AnyStore) -> AnyStore:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _release(self) -> None:
        """As if the store had been collected: a server stays for as long as it has clients."""
        self.close()

    def _call(
        self,
        op: str,
        keys: list[str],
        values: list[bytes],
        number: int = 0,
        timeout: Timeout | None = None,
    ) -> Any:
        seconds = self._seconds if timeout is None else to_seconds(timeout)
        request = Request(op, keys, values, number, seconds)
        check_sizes(request)
        return self._execute(request)

    def _execute(self, request: Request) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not implement {request.op}")


def _key(key: Text) -> str:
    if isinstance(key, str):
        plain = type(key) is str and key.isascii()
        return key if plain else key.encode().decode()  # which refuses lone surrogates
    if isinstance(key, bytes):
        return key.decode()
    raise TypeError(f"a key must be str or bytes, not {type(key).__name__}")


def _keys(keys: Iterable[Text]) -> list[str]:
    return [_key(key) for key in _listed(keys, "keys")]


def _listed(items: Iterable[Text], what: str) -> Iterable[Text]:
    if isinstance(items, str | bytes):
        raise TypeError(f"{what} must be a list, not one {type(items).__name__}")
    return items


def _value(value: Text) -> bytes:
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    raise TypeError(f"a value must be str or bytes, not {type(value).__name__}")
