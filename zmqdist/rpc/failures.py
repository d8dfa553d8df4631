"""Carries an exception to the caller: as its own type, with the remote traceback in its text."""

import contextlib
import pickle
import traceback
from typing import Any, NamedTuple

from zmqdist.pickling import pack, unpack

_OURS = ("zmqdist.rpc.", "zmqdist.futures")
_ON = "\n\nOn worker "


class Failure(NamedTuple):
    message: str
    origin: str
    """Which worker raised it, and the traceback there."""
    forms: list[bytes]
    """Pickles of its class, arguments and attributes, from the most complete to the least."""
    kind: str


class _Verbatim(str):
    """KeyError shows the repr of its argument."""

    def __repr__(self) -> str:
        return self


def describe(error: BaseException, worker: str, same_program: bool) -> Failure:
    frames = error.__traceback__
    while frames and str(frames.tb_frame.f_globals.get("__name__")).startswith(_OURS):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    forms = []
    if isinstance(error, Exception):  # SystemExit and its kin would end the caller
        kind = type(error)
        for form in (error, (kind, error.args, vars(error)), (kind, (_message(error),), {})):
            with contextlib.suppress(Exception):
                stream, buffers = pack(form, same_program)
                forms.append(pickle.dumps((stream, [bytearray(buffer) for buffer in buffers])))
    only_passed_on = frames is None and _ON in _message(error)
    origin = "" if only_passed_on else f"\n\nOn {worker}:\n{text.rstrip()}"
    return Failure(_message(error), origin, forms, type(error).__name__)


def rebuild(failure: Failure) -> Exception:
    for form in failure.forms:
        with contextlib.suppress(Exception):
            error = _from_form(unpack(*pickle.loads(form)))
            if str(error) == failure.message or form is failure.forms[-1]:
                return _with_text(error, failure.message + failure.origin)
    return RuntimeError(f"{failure.kind}: {failure.message}{failure.origin}")


def duplicate(error: BaseException) -> Exception:
    """To raise in place of a stored error, whose traceback would keep the raiser's locals."""
    return rebuild(describe(error, "", True)._replace(origin=""))


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<its __str__ failed>"


def _from_form(form: Any) -> Exception:
    if isinstance(form, Exception):
        return form
    kind, args, attributes = form
    error: Exception = kind.__new__(kind)  # its __init__ may want other arguments than it keeps
    error.args = args
    vars(error).update(attributes)
    return error


def _with_text(error: Exception, text: str) -> Exception:
    if isinstance(error, OSError) and error.strerror and error.filename is None:
        error.strerror = text.removeprefix(f"[Errno {error.errno}] ")
    elif isinstance(error, ImportError):
        error.msg = text
    elif len(error.args) <= 1:
        arguments, error.args = error.args, (_Verbatim(text),)
        if str(error) != text:
            error.args = arguments
    return error if str(error) == text else _as_subclass(error, text)


def _as_subclass(error: Exception, text: str) -> Exception:
    """For an exception that builds its own text, and whose arguments must stay as they are."""
    kind = type(error)
    namespace = {
        "__str__": lambda _: text,
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__reduce__": lambda _: (_restore, (describe(error, "", True), text)),
    }
    subclass: Any = type(kind.__name__, (kind,), namespace)
    try:
        twin: Exception = subclass(*error.__reduce__()[1])
    except Exception:
        twin = subclass.__new__(subclass)
    twin.args = error.args
    vars(twin).update(vars(error))
    return twin


def _restore(failure: Failure, text: str) -> Exception:
    return rebuild(failure._replace(origin=text.removeprefix(failure.message)))
