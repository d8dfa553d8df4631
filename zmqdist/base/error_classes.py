"""Copies an error into a subclass, as when torch's RPC would raise another class than ours."""

import contextlib
from typing import Any

_STANDS_IN = "_zmqdist_stands_in"


def also_as(second: type[Exception], error: Exception) -> Exception:
    """A copy of `error` that `except` catches by its own class, and by `second` as well.

    If its class cannot be subclassed or copied, the result is `error` itself.
    """
    if not isinstance(error, second):
        with contextlib.suppress(Exception):
            twin = copy_as(_combined(type(error), second), error)
            if str(twin) == str(error):
                twin.__cause__, twin.__context__ = error.__cause__, error.__context__
                twin.__suppress_context__ = error.__suppress_context__
                return twin.with_traceback(error.__traceback__)
    return error


def _combined(first: type[Exception], second: type[Exception]) -> type[Exception]:
    def reduce(error: Exception) -> tuple[Any, ...]:
        """Pickle would look the class up by its name, and find `first`."""
        return also_as, (second, copy_as(first, error))

    bases = (second,) if issubclass(second, first) else (first, second)
    return stand_in_for(first, bases, __reduce__=reduce)


def stand_in_for(kind: type[Exception], bases: tuple[type, ...], **methods: Any) -> type[Exception]:
    """A new class that prints with the name of `kind`."""
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, _STANDS_IN: True}
    return type(kind.__name__, bases, names | methods)


def copy_as(kind: type[Exception], error: Exception) -> Exception:
    """A copy of `error` in a class that stands in for its own, or that its own stands in for."""
    original: Any = next(each for each in type(error).__mro__ if _STANDS_IN not in vars(each))
    try:  # the constructor fills the fields of a built-in class, such as `errno`
        twin = kind(*original.__reduce__(error)[1])
    except Exception:  # it wants other arguments than it keeps
        twin = kind.__new__(kind)
    twin.args = error.args
    vars(twin).update(vars(error))
    return twin
