"""Copies a class that the receiver cannot import: first an empty one, and then its attributes.

The copy is not made by running the class statement again. What the program's own metaclasses and
`__init_subclass__` methods have done is in the attributes and globals already, so they are skipped.
"""

from __future__ import annotations

import abc
import contextlib
import enum
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from shm.core import is_plain
from zmqdist.private.cpython import virtual_subclasses
from zmqdist.serialization import definitions, enums
from zmqdist.serialization.modules import is_library

_IS_HEAP_TYPE = 1 << 9
_NOT_ATTRIBUTES = frozenset(
    ["__module__", "__dict__", "__slotnames__", "_abc_impl", "__annotate_func__"]
)
_SCALARS = (type(None), bool, int, float, str)
LAYOUT_DESCRIPTORS = (types.MemberDescriptorType, types.GetSetDescriptorType)
"""Python makes these for a class's slots, and for its instances' `__dict__` and `__weakref__`."""


def is_made_at_run_time(cls: type) -> bool:
    """Unlike the types that are built into Python, such as that of a function."""
    return bool(cls.__flags__ & _IS_HEAP_TYPE)


def attributes_of(cls: type) -> dict[str, Any]:
    """Those that a new class would not get by itself."""
    return {
        name: value
        for name, value in vars(cls).items()
        if name not in _NOT_ATTRIBUTES and not _is_layout(cls, value)
        if not (isinstance(cls, enum.EnumMeta) and enums.is_bookkeeping(cls, name, value))
    }


def _is_layout(cls: type, value: Any) -> bool:
    return type(value) in LAYOUT_DESCRIPTORS and value.__objclass__ is cls


class _Step:
    """Unpickling it calls the function."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> Any:
        return self._reduced


class Backlog:
    """Holds data back while a pickler is inside a class, until that has its methods.

    A method's globals may hold instances, which need `__hash__` or `__setstate__` to be unpickled.
    """

    def __init__(self) -> None:
        self.depth = 0
        self.attributes: list[_Step] = []
        self._globals: list[tuple[int, _Step]] = []

    def sift(self, values: dict[str, Any], order: dict[str, Any], target: object) -> dict[str, Any]:
        """Returns the globals that may go now. The others are set in `target`, in that `order`."""
        if not self.depth:
            return values
        now = {name: value for name, value in values.items() if _is_free_of_instances(value)}
        if later := values.keys() - now.keys():
            self._globals += [
                (index, _Step(dict.__setitem__, target, name, values[name]))
                for index, name in enumerate(list(order))
                if name in later
            ]
        return now

    def leave_class(self) -> list[_Step]:
        self.depth -= 1
        if self.depth:
            return []
        steps = [step for _, step in sorted(self._globals, key=lambda each: each[0])]
        steps += self.attributes
        self._globals, self.attributes = [], []
        return steps


def _is_free_of_instances(value: Any) -> bool:
    return isinstance(value, (*definitions.KINDS, types.ModuleType)) or is_plain(value)


class _End:
    """The pickler reaches this when it has written a class's methods."""

    def __init__(self, backlog: Backlog, steps: list[_Step]) -> None:
        self._backlog, self._steps = backlog, steps

    def __reduce__(self) -> Any:
        self._backlog.attributes += self._steps
        return len, (self._backlog.leave_class(),)


class _Outline(NamedTuple):
    """What must be known when a class is made."""

    metaclass: type
    name: str
    qualified_name: str
    bases: tuple[Any, ...]
    body: dict[str, Any]
    members: list[enums.Member]


def reduce_class(cls: type, version: object, backlog: Backlog) -> tuple[Any, ...]:
    """A copy that the receiver has already is rewritten only for a new `version`, and not None."""
    backlog.depth += 1
    methods, special, data = {}, {}, []
    for name, value in attributes_of(cls).items():
        if _is_free_of_instances(value) or hasattr(type(value), "__get__"):
            methods[name] = value
        elif name.startswith("__") and name.endswith("__"):
            special[name] = value
        else:
            data.append(_Step(_fill, cls, version, {name: value}))
    states = enums.states_of(cls) if isinstance(cls, enum.EnumMeta) else {}
    data.append(_Step(_finish, cls, version, states, virtual_subclasses(cls)))
    steps = [_Step(_fill, cls, version, each) for each in (methods, special)]
    arguments = definitions.identity_of(cls), _outline_of(cls)
    return _class, arguments, [*steps, _End(backlog, data)], None, None, _ignore


def _outline_of(cls: type) -> _Outline:
    own, body = vars(cls), dict[str, Any](__module__=cls.__module__)
    bases, members = cls.__bases__, []
    if "__slots__" in own:
        body["__slots__"] = [name for name, value in own.items() if _is_layout(cls, value)]
    if isinstance(own.get("__dict__"), property):
        body["__dict__"] = own["__dict__"]
    if "__orig_bases__" in own:
        body["__orig_bases__"] = own["__orig_bases__"]
    if isinstance(cls, enum.EnumMeta):
        members = enums.members_of(cls)
    elif _metaclass_of(type(cls), _is_users) in (type, abc.ABCMeta):
        # The hooks that do run, those of the receiver's own classes, often read such attributes.
        body |= {k: v for k, v in own.items() if type(v) in _SCALARS and not k.startswith("__")}
    else:  # a library's metaclass may insist on the bases as they were written
        bases = own.get("__orig_bases__", bases)
    return _Outline(type(cls), cls.__name__, cls.__qualname__, bases, body, members)


# The receiver's side


def set_attribute(cls: type, name: str, value: object) -> None:
    _metaclass_of(type(cls), _is_copy).__setattr__(cls, name, value)


def _is_copy(cls: type) -> bool:
    return not definitions.is_own(cls)


def _is_users(cls: type) -> bool:
    return _is_copy(cls) or not (definitions.is_importable(cls) and is_library(cls.__module__))


def _metaclass_of(metaclass: type, is_skipped: Callable[[type], bool]) -> Any:
    return next(
        each for each in metaclass.__mro__ if issubclass(each, type) and not is_skipped(each)
    )


def _class(identity: str, outline: _Outline) -> Any:
    if (cls := definitions.with_identity(identity)) is not None:
        return cls
    try:
        cls = _make(outline, _is_copy)
    except Exception:  # a hook needs the statement's keywords, or more of its body
        cls = _make(outline, _is_users)
    return definitions.note_copy(identity, cls)


def _make(outline: _Outline, is_skipped: Callable[[type], bool]) -> Any:
    maker, bases = _metaclass_of(outline.metaclass, is_skipped), types.resolve_bases(outline.bases)
    body = maker.__prepare__(outline.name, bases)
    for name, value in outline.body.items():
        body[name] = value
    if outline.members:
        enums.add_members(outline.members, body)
    with _without_hooks(bases, is_skipped):
        cls = maker.__new__(outline.metaclass, outline.name, bases, body)
        maker.__init__(cls, outline.name, bases, body)
    if outline.members:
        enums.remove_scaffold(cls)
    maker.__setattr__(cls, "__qualname__", outline.qualified_name)
    return cls


@contextlib.contextmanager
def _without_hooks(bases: tuple[type, ...], is_skipped: Callable[[type], bool]) -> Iterator[None]:
    """Python has no way to make a class without calling `__init_subclass__`."""
    with contextlib.ExitStack() as stack:
        for base in (each for direct in bases for each in direct.__mro__):
            if (hook := vars(base).get("__init_subclass__")) and is_skipped(base):
                _metaclass_of(type(base), _is_copy).__delattr__(base, "__init_subclass__")
                stack.callback(set_attribute, base, "__init_subclass__", hook)
        yield


def _fill(cls: type, version: object, attributes: dict[str, Any]) -> None:
    if definitions.is_outdated(cls, version):
        for name, value in attributes.items():
            set_attribute(cls, name, value)


def _finish(cls: Any, version: object, states: dict[str, Any], subclasses: list[type]) -> None:
    if definitions.is_outdated(cls, version):
        for name, state in states.items():
            vars(cls[name]).update(state)
        for subclass in subclasses:
            abc.ABCMeta.register(cls, subclass)
        definitions.note_version(cls, version)


def _ignore(cls: type, steps: object) -> None:
    """The steps have done their work by being unpickled."""
