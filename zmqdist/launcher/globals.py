"""Lets a function that travels by value keep its globals on a rank from one task to the next.

A rank has one lasting namespace for each namespace of the caller. The caller sends a global the
first time that a function uses it, and again only after it has changed in the caller. Otherwise the
rank keeps its own version, with whatever earlier tasks have done to it.
"""

from __future__ import annotations

import contextlib
import pickle
import sys
import types
import zlib
from typing import Any, NamedTuple

from zmqdist.serialization.closures import NAMED_KINDS

_CODE_KINDS = (*NAMED_KINDS, types.ModuleType)  # always sent, since they bring globals of their own
_Key = tuple[int, str]
"""The id of one of the caller's namespaces, and a name in it."""


class _Version(NamedTuple):
    namespace: dict[str, Any]
    value: object
    checksum: int | None
    code: list[object]
    """The functions and classes inside the value."""

    def is_same_as(self, other: _Version | None) -> bool:
        return other is not None and other.value is self.value and other.checksum == self.checksum


class SentGlobals:
    """What the caller has sent to its ranks. Without `remember`, everything is sent every time."""

    def __init__(self, remember: bool) -> None:
        self._remember = remember
        self._namespaces: dict[int, dict[str, Any]] = {}  # kept alive, so that no id is reused
        self._delivered: dict[_Key, _Version] = {}
        self._current: dict[_Key, _Version] = {}

    def rebind(self, function: types.FunctionType, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
        """Edit cloudpickle's reduction of a function, so that it uses a lasting namespace."""
        make, (code, basics, *other_arguments), (attributes, slots), *rest = reduced
        namespace = self._namespaces[id(function.__globals__)] = function.__globals__
        if self._remember:
            used = slots["__globals__"].items()
            slots["__globals__"] = {k: v for k, v in used if self._must_send(namespace, k, v)}
            # The code inside a global that stays behind may use globals that have changed.
            # cloudpickle unpickles this list for its side effects alone.
            for name, _ in used:
                if name not in slots["__globals__"]:
                    slots["_cloudpickle_submodules"] += self._current[id(namespace), name].code
        arguments = (code, _Namespace(id(namespace), basics), *other_arguments)
        return make, arguments, (attributes, slots), *rest

    def finish_task(self, delivered: bool) -> None:
        """Say whether the ranks are sure to have received what was pickled since the last call."""
        known = self._delivered | self._current
        if not delivered:  # the ranks may have either version of what was sent
            known = {k: v for k, v in known.items() if v.is_same_as(self._delivered.get(k))}
        self._delivered = {k: v for k, v in known.items() if v.namespace.get(k[1]) is v.value}
        self._current = {}

    def _must_send(self, namespace: dict[str, Any], name: str, value: object) -> bool:
        if isinstance(value, _CODE_KINDS):
            return True
        key = id(namespace), name
        if key not in self._current:
            self._current[key] = _Version(namespace, value, *_Checksum.of(value))
        return not self._current[key].is_same_as(self._delivered.get(key))


class _Namespace:
    """Unpickles as the rank's lasting namespace."""

    def __init__(self, key: int, basics: dict[str, Any]) -> None:
        self._arguments = key, basics

    def __reduce__(self) -> tuple[Any, ...]:
        return _lasting_namespace, self._arguments


_lasting: dict[int, dict[str, Any]] = {}


def _lasting_namespace(key: int, basics: dict[str, Any]) -> dict[str, Any]:
    """The caller's `__main__` becomes the rank's own, so ranks can send its classes by name."""
    is_main = basics.get("__name__") == "__main__"
    namespace = vars(sys.modules["__main__"]) if is_main else _lasting.setdefault(key, {})
    namespace.update(basics)
    return namespace


class _Checksum(pickle.Pickler):
    """Notices that an object has been changed in place."""

    code: list[object]

    @classmethod
    def of(cls, value: object) -> tuple[int | None, list[object]]:
        """Returns the checksum, or None if pickle refuses the value, and the code inside it."""
        checksum = 0

        def add(data: Any) -> None:
            nonlocal checksum
            checksum = zlib.crc32(pickle.PickleBuffer(data).raw(), checksum)

        pickler = cls(types.SimpleNamespace(write=add), 5, buffer_callback=add)
        pickler.code = []
        with contextlib.suppress(Exception):
            pickler.dump(value)
            return checksum, pickler.code
        return None, pickler.code

    def reducer_override(self, value: Any) -> Any:
        """Code, locks and queues count by their identity."""
        if isinstance(value, _CODE_KINDS) and value is not int:
            self.code.append(value)
        elif not str(type(value).__module__).startswith(("_thread", "multiprocessing.")):
            return NotImplemented
        return int, (id(value),)
