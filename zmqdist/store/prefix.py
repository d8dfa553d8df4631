"""A view of another store under a prefix."""

import copy
from typing import Any

from zmqdist.store.base import Store
from zmqdist.store.foreign import adapt
from zmqdist.store.protocol import Request, check_sizes


class PrefixStore(Store):
    """A view of another store that puts a prefix and a slash before every key.

    It sees only the keys with that prefix, and shares the other store's timeout.

    Args:
        prefix: The prefix.
        store: One of zmqdist's stores, or one of torch's.
    """

    def __init__(self, prefix: str, store: Any) -> None:
        if not isinstance(prefix, str):
            raise TypeError(f"the prefix must be a str, not {type(prefix).__name__}")
        self.underlying_store = store
        self._prefix = prefix + "/"
        self._inner = adapt(store)

    @property
    def _seconds(self) -> float:
        return self._inner._seconds

    @_seconds.setter
    def _seconds(self, seconds: float) -> None:
        self._inner._seconds = seconds

    def clone(self) -> "PrefixStore":
        """Return another view of the same keys, with a timeout of its own."""
        twin = copy.copy(self)
        twin._inner = self._inner.clone()
        return twin

    def _execute(self, request: Request) -> Any:
        request.keys = [self._prefix + key for key in request.keys]
        check_sizes(request)
        return self._inner._execute(request)
