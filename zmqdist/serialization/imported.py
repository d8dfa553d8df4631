"""In a rank or a pool's worker: meets a copy of something that its own import has made too.

After `from utils import settings`, the program's global and `utils.settings` are one object, and
they must be one here. So this process uses its own, and takes over the program's contents if the
program has changed them. The program cannot tell what it had done before the object was first sent,
so that is found by comparing both sides with the object as it was after the import here.
"""

from __future__ import annotations

import dis
import importlib
import sys
import types
import warnings
from typing import Any, NamedTuple

from zmqdist.serialization import functions, modules
from zmqdist.serialization.definitions import KINDS
from zmqdist.serialization.pickling import Packer, digest_of
from zmqdist.serialization.values import can_be_shared, has_identity, has_state

# Every module of the user's is looked at after its import, so large values are passed over.
_MOST_OBJECTS, _MOST_BYTES = 2000, 2**20
_ABSENT = object()


class _State(NamedTuple):
    digest: bytes
    objects: list[Any]
    """Values with the same digest have their corresponding objects in the same order."""


_after_import: dict[str, dict[str, _State | None]] = {}
_adopted: dict[tuple[str, str], int | None] = {}
"""For names that have been met: the id of the program's object, if ours stands for that."""
_module_count = 0


def note_imports(are_untouched: bool) -> None:
    """The modules that are new `are_untouched` if no task has run since the last call."""
    global _module_count
    if _module_count == len(sys.modules):
        return
    _module_count = len(sys.modules)
    for name in sys.modules.copy().keys() - _after_import.keys():
        names = modules.attributes_of(sys.modules.get(name))
        is_wanted = are_untouched and modules.is_users(names)
        _after_import[name] = {
            key: _state_of(value, is_bounded=True)
            for key, value in (names.copy().items() if is_wanted else ())
            if not (key.startswith("__") or issubclass(type(value), (*KINDS, types.ModuleType)))
        }


def adopt(module: str, name: str, table: list[Any], origin: int | None, is_pushed: bool) -> None:
    """Make the copy's table and the module agree. `origin` is the id of the program's object."""
    names, key = vars(importlib.import_module(module)), (module, name)
    own, copy = names.get(name, _ABSENT), table[0]
    if key in _adopted or is_pushed or own is _ABSENT or own is copy:
        is_same = origin is not None and _adopted.get(key, origin) == origin
    elif (counterparts := _counterparts_if_own_stays(module, name, own, copy)) is not None:
        table[:] = [own if each is copy else counterparts.get(id(each), each) for each in table]
        _adopted[key] = origin
        return
    else:
        is_same = True
    if is_same and (own is copy or _take_contents(own, copy)):
        table[:] = [own if each is copy else each for each in table]
        _adopted[key] = origin
    else:
        names[name], _adopted[key] = copy, None


def _counterparts_if_own_stays(
    module: str, name: str, own: Any, copy: Any
) -> dict[int, Any] | None:
    """By the ids of the copy's objects. None if only the program has changed the value."""
    sent, now = _state_of(copy), _state_of(own)
    first = _after_import[module].get(name) if module in _after_import else now
    for state in (now, first):
        if sent and state and sent.digest == state.digest:
            return dict(zip(map(id, sent.objects), state.objects, strict=False))
    if not has_identity(own) and _is_computed(sys.modules[module], name):
        return {}
    if first is now or (first and now and first.digest == now.digest):
        return None
    raise ValueError(
        f"{module}.{name} differs between the program and this process, and either may have "
        f"changed it; use it as {module}.{name} for this process's own, or send yours with "
        f"ranks.push({name}={name})"
    )


def _is_computed(module: Any, name: str) -> bool:
    """Whether each import computes it, as with a rank's number, and no function assigns it."""
    try:
        code = module.__loader__.get_code(module.__name__)
        instructions = list(dis.get_instructions(code))
    except (AttributeError, ImportError, OSError, SyntaxError, TypeError):
        return False
    sources, constants = [], 0  # how many of the latest values on the stack are literals
    for each in instructions:
        if each.opname == "STORE_NAME" and each.argval == name:
            sources.append(constants > 0)
        elif each.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            constants += 1
        elif each.opname == "SWAP":  # as in `a, b = 1, 2`
            constants *= constants >= each.argval
        elif not each.opname.startswith(("STORE_", "UNPACK_SEQUENCE", "EXTENDED_ARG")):
            constants = 0
    is_literal = sources in ([], [True])
    return not is_literal and name not in functions.names_in(code).assigned


def _take_contents(own: Any, copy: Any) -> bool:
    """In place, since the module's defaults and other modules may refer to the object."""
    kind = type(own)
    if kind is not type(copy) or not has_state(own):
        return kind is type(copy) is object
    if isinstance(own, dict | set):
        own.clear()
        own.update(copy)
    elif isinstance(own, list):
        own[:] = copy
    elif kind is types.SimpleNamespace:
        return _take_contents(vars(own), vars(copy))
    elif kind.__basicsize__ > _Plain.__basicsize__ or not kind.__dictoffset__:
        return False  # some of its state is not in attributes
    if kind.__dictoffset__:  # the two share these, since the copy's parts may lead back to it
        object.__setattr__(own, "__dict__", vars(copy))
    return True


class _Plain:
    pass


def _state_of(value: Any, is_bounded: bool = False) -> _State | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            packer = _Comparer(is_bounded)
            return _State(digest_of(packer.pack(value)), packer.objects)
    except Exception:
        return None


class _Comparer(Packer):
    """Gives equal values the same pickle, although they share strings or order sets differently."""

    def __init__(self, is_bounded: bool) -> None:
        super().__init__()
        self.fast = True
        self.objects: list[Any] = []
        self._indices: dict[int, int] = {}
        self._is_bounded, self._count = is_bounded, 0

    def persistent_id(self, value: Any) -> object:
        kind, self._count = type(value), self._count + 1
        if self._is_bounded and (self._count > _MOST_OBJECTS or _size_of(value) > _MOST_BYTES):
            raise OverflowError
        if issubclass(kind, KINDS):
            return id(value)
        if can_be_shared(value):
            if id(value) in self._indices:
                return self._indices[id(value)]
            self._indices[id(value)] = len(self.objects)
            self.objects.append(value)
        if kind in (set, frozenset) and all(type(each) in (str, int, bytes) for each in value):
            return str(sorted(map(repr, value)))
        return kind.__name__ if kind.__module__ == "_thread" else None


def _size_of(value: Any) -> int:
    if type(value) in (str, bytes, bytearray, set, frozenset):
        return sys.getsizeof(value)
    return value.nbytes if hasattr(type(value), "nbytes") else 0
