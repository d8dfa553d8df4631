"""The methods that every store has. Each kind supplies only the way a request is carried out."""

from __future__ import annotations

import contextlib
import copy
import math
import operator
from collections.abc import Iterable
from datetime import timedelta
from typing import Any, TypeVar

from zmqdist.base.units import Timeout, to_seconds
from zmqdist.errors import DistError
from zmqdist.store.barrier import new_caller
from zmqdist.store.protocol import Request, StoreTimeoutError, check_sizes

DEFAULT_TIMEOUT = 300.0
_LEAVE_SECONDS = 0.01  # each kind of store adds the time that it may take to answer
Text = str | bytes
AnyStore = TypeVar("AnyStore", bound="Store")


class Store:
    """The base class of the stores, which hold keys and values that processes share.

    Keys and values go in as `str` or `bytes`, and values come out as `bytes`. Any thread may use a
    store. Each method is atomic, and raises `DistNetworkError` if the store's server has gone.

    Example:
        >>> store = dist.HashStore()
        >>> store.set("epoch", "3")
        >>> store.get("epoch")
        b'3'
    """

    _seconds = DEFAULT_TIMEOUT
    _is_clone = False

    def set(self, key: Text, value: Text) -> None:
        """Set a key, replacing any value that it has.

        Args:
            key: The key.
            value: Its new value.
        """
        self._call("set", [_key(key)], [_value(value)])

    def get(self, key: Text) -> bytes:
        """Read a key, waiting until somebody has set it.

        Args:
            key: The key.

        Returns:
            Its value.

        Raises:
            DistStoreError: The store's timeout passed.
        """
        value: bytes = self._call("get", [_key(key)], [])[0]
        return value

    def multi_set(self, keys: Iterable[Text], values: Iterable[Text]) -> None:
        """Set several keys at once.

        Args:
            keys: The keys.
            values: A value for each.
        """
        names, contents = _keys(keys), [_value(value) for value in _listed(values, "values")]
        if len(names) != len(contents):
            raise ValueError(f"multi_set got {len(names)} keys but {len(contents)} values")
        self._call("set", names, contents)

    def multi_get(self, keys: Iterable[Text]) -> list[bytes]:
        """Read several keys at once, waiting until all have been set.

        Args:
            keys: The keys.

        Returns:
            Their values, in the same order.

        Raises:
            DistStoreError: The store's timeout passed.
        """
        return list(self._call("get", _keys(keys), []))

    def append(self, key: Text, value: Text) -> None:
        """Add bytes to the end of a key's value. A missing key counts as empty.

        Args:
            key: The key.
            value: The bytes to add.
        """
        self._call("append", [_key(key)], [_value(value)])

    def add(self, key: Text, amount: int) -> int:
        """Add to a counter, which is kept as decimal text. A missing key counts as 0.

        Args:
            key: The key.
            amount: The whole number to add, which may be negative.

        Returns:
            The sum.

        Raises:
            DistStoreError: The value is not a number, or the sum does not fit in 64 bits.
        """
        amount = operator.index(amount)
        if not -(2**63) <= amount < 2**63:
            raise ValueError(f"the amount {amount} does not fit in 64 bits")
        return int(self._call("add", [_key(key)], [], amount))

    def compare_set(self, key: Text, expected_value: Text, desired_value: Text) -> bytes:
        """Set a key only if it has the expected value.

        Args:
            key: The key.
            expected_value: The value that it must have. An empty one also matches a missing key.
            desired_value: The value to write.

        Returns:
            The key's value afterwards, or `expected_value` if the key is still missing.
        """
        values = [_value(expected_value), _value(desired_value)]
        return bytes(self._call("compare_set", [_key(key)], values))

    def wait(self, keys: Iterable[Text], timeout: Timeout | None = None) -> None:
        """Wait until all of several keys have been set.

        Args:
            keys: The keys.
            timeout: Seconds or a `timedelta`; the store's timeout if None.

        Raises:
            DistStoreError: The timeout passed. The message lists the missing keys.
        """
        self._call("wait", _keys(keys), [], timeout=timeout)

    def check(self, keys: Iterable[Text]) -> bool:
        """Find out, without waiting, whether several keys have been set.

        Args:
            keys: The keys.

        Returns:
            True if all of them have.
        """
        return bool(self._call("check", _keys(keys), []))

    def delete_key(self, key: Text) -> bool:
        """Remove a key.

        Args:
            key: The key.

        Returns:
            True if it existed.
        """
        return bool(self._call("delete_key", [_key(key)], []))

    def num_keys(self) -> int:
        """Return the number of keys that have a value."""
        return int(self._call("num_keys", [""], []))

    def list_keys(self) -> list[str]:
        """Return the keys that have a value."""
        return list(self._call("list_keys", [""], []))

    def queue_push(self, key: Text, value: Text) -> None:
        """Add an item to the end of a queue. A queue is separate from a value with the same key.

        Args:
            key: The queue's name.
            value: The item.
        """
        self._call("queue_push", [_key(key)], [_value(value)])

    def queue_pop(self, key: Text, block: bool = True) -> bytes:
        """Take the oldest item from a queue.

        Args:
            key: The queue's name.
            block: Wait for an item if there is none.

        Returns:
            The item.

        Raises:
            QueueEmptyError: There is no item, and `block` is false.
            DistStoreError: The store's timeout passed.
        """
        return bytes(self._call("queue_pop", [_key(key)], [], int(bool(block))))

    def queue_len(self, key: Text) -> int:
        """Count the items in a queue.

        Args:
            key: The queue's name.

        Returns:
            The number of items, which is 0 for a queue that has never been used.
        """
        return int(self._call("queue_len", [_key(key)], []))

    def barrier(self, key: Text, world_size: int, timeout: Timeout | None = None) -> None:
        """Wait until several callers have arrived with the same key.

        A caller that times out, is interrupted or dies no longer counts, so it may try again.

        Args:
            key: The barrier's name, which may be used again.
            world_size: The number of callers.
            timeout: Seconds or a `timedelta`; the store's timeout if None.

        Raises:
            DistStoreError: The timeout passed, or those who wait gave another `world_size`.
        """
        if not 0 < operator.index(world_size) < 2**31:
            raise ValueError(f"world_size must be at least 1 and below 2**31, not {world_size}")
        keys, caller, ticket = [_key(key)], [new_caller()], 0
        try:
            ticket = self._call("arrive", keys, caller, operator.index(world_size), timeout)
            self._call("pass", keys, caller, ticket, timeout)
        except BaseException as error:
            with contextlib.suppress(DistError, ValueError):  # the first error says more
                has_opened = self._call("leave", keys, caller, ticket, _LEAVE_SECONDS)
                if has_opened and isinstance(error, StoreTimeoutError):
                    return  # the others have counted this caller, and gone on
            raise

    @property
    def timeout(self) -> timedelta:
        """How long a read may block. Zero means no limit."""
        return timedelta(seconds=0 if math.isinf(self._seconds) else self._seconds)

    def set_timeout(self, timeout: Timeout) -> None:
        """Change how long this store's reads and waits may block.

        Args:
            timeout: Seconds or a `timedelta`; 0 for no limit.
        """
        self._seconds = to_seconds(timeout)

    def clone(self: AnyStore) -> AnyStore:
        """Return another handle on the same contents, with its own timeout and a no-op `close`."""
        twin = copy.copy(self)
        twin._is_clone = True
        return twin

    def close(self) -> None:
        """Release the store now, rather than when it is collected or the process ends."""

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
