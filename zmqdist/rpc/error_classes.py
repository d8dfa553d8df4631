"""Gives an error a second class, for the cases in which torch's RPC raises another than ours."""

import contextlib
import functools
from typing import Any


def also_as(second: type[Exception], error: Exception) -> Exception:
    """A copy of `error` that `except` catches by its own class, and by `second` as well.

    If its class cannot be subclassed or copied, the result is `error` itself.
    """
    if not isinstance(error, second):
        with contextlib.suppress(Exception):
            twin = _copy_as(_combined(type(error), second), error)
            if str(twin) == str(error):
                twin.__cause__, twin.__context__ = error.__cause__, error.__context__
                twin.__suppress_context__ = error.__suppress_context__
                return twin.with_traceback(error.__traceback__)
    return error


@functools.lru_cache(maxsize=256)
def _combined(first: Any, second: Any) -> type[Exception]:
    namespace = {
        "__module__": first.__module__,
        "__qualname__": first.__qualname__,
        # Pickle would look the class up by its name, and find `first`.
        "__reduce_ex__": lambda self, _: (also_as, (second, _copy_as(first, self))),
    }
    bases = (second,) if issubclass(second, first) else (first, second)
    return type(first.__name__, bases, namespace)


def _copy_as(kind: type[Exception], error: Exception) -> Exception:
    recipe: Any = error.__reduce__()
    try:
        twin = kind(*recipe[1])  # which fills the fields of a built-in class, such as `errno`
    except Exception:  # its __init__ wants other arguments than it keeps
        twin = kind.__new__(kind)
    twin.args = error.args
    vars(twin).update(vars(error))
    return twin
