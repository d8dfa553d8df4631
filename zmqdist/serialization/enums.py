"""Copies the members of an enum, without calling its `__new__` or `__init__` again."""

from __future__ import annotations

from typing import Any, NamedTuple

from zmqdist.private.cpython import enum_data_type


class Member(NamedTuple):
    name: str
    value: Any
    data_type: Any
    arguments: tuple[Any, ...]
    """For the `__new__` of the data type, such as `str`, that the enum is mixed with."""


def is_bookkeeping(cls: Any, name: str, value: Any) -> bool:
    """Whether the enum's metaclass makes this attribute."""
    is_reserved = name[:1] == name[-1:] == "_" and name[:2] != "__" and name != "_boundary_"
    is_hook = isinstance(value, classmethod | staticmethod)
    return name in cls.__members__ or name == "__new__" or (is_reserved and not is_hook)


def members_of(cls: Any) -> list[Member]:
    kind = enum_data_type(cls)

    def arguments(member: Any) -> Any:
        if hasattr(kind, "__getnewargs__"):
            return kind.__getnewargs__(member)
        return () if kind.__new__ is object.__new__ else kind.__reduce__(member)[1]

    return [Member(name, m._value_, kind, arguments(m)) for name, m in cls.__members__.items()]


def states_of(cls: Any) -> dict[str, dict[str, Any]]:
    """The members' own attributes. They come last, since they may lead to other members."""
    return {
        name: {k: v for k, v in vars(member).items() if not k[:1] == k[-1:] == "_"}
        for name, member in cls.__members__.items()
    }


def add_members(members: list[Member], body: Any) -> None:
    """Call `remove_scaffold` once the class has been made from the body."""

    def new(cls: Any, index: Any) -> Any:
        # An enum that is mixed with tuple passes its arguments in one.
        _, value, data_type, arguments = members[index[0] if type(index) is tuple else index]
        member = data_type.__new__(cls, *arguments)
        member._value_ = value
        return member

    body["__new__"], body["__init__"] = new, lambda *_: None
    for index, member in enumerate(members):
        body[member.name] = index


def remove_scaffold(cls: type) -> None:
    for name in vars(cls).keys() & {"__init__", "__new_member__"}:
        type.__delattr__(cls, name)
