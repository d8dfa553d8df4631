"""Carries an exception to the caller: as its own type, with the remote traceback in its text."""

import threading
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

from zmqdist.base.error_classes import copy_as, stand_in_for
from zmqdist.serialization import frame
from zmqdist.serialization.definitions import PEER, Receiver
from zmqdist.serialization.pickling import pack

_OUR_MODULES = ("zmqdist.rpc.", "zmqdist.base.futures")
_ON = "\n\nOn worker "
_LONGEST_HISTORY = 20_000  # characters, after which further workers add no traceback
T = TypeVar("T")


class RemoteException(NamedTuple):
    message: str
    origin: str
    """Which worker raised it, and the traceback there."""
    forms: list[bytes]
    """Pickles of its class, arguments and attributes, from the most complete to the least."""
    kind: str


class _Verbatim(str):
    """A message that prints without quotes, although KeyError shows the repr of its argument."""

    def __repr__(self) -> str:
        return self


def describe(
    error: BaseException, worker: str = "", receiver: Receiver = PEER, may_exit: bool = False
) -> RemoteException:
    """Prepare an exception for sending. This never raises, whatever its own methods do.

    Without a `worker`, its text stays as it is. `SystemExit` and its kin, which would end the
    receiver, become a `RuntimeError` unless it `may_exit`.
    """
    message = _attempt(lambda: str.__str__(str(error)), "<its __str__ failed>")
    kind = type(error)
    forms = []
    if may_exit or issubclass(kind, Exception):
        makers: list[Callable[[], object]] = [
            lambda: error,
            lambda: (kind, error.args, vars(error)),
            lambda: (kind, (message,), {}),
        ]
        forms = [_attempt(partial(_pickled, make, receiver), b"") for make in makers]
    origin = _attempt(lambda: _origin(error, message, worker), f"\n\nOn {worker}") if worker else ""
    return RemoteException(message, origin, list(filter(None, forms)), kind.__name__)


def rebuild(failure: RemoteException) -> Exception:
    def from_pickle(form: bytes) -> Exception | None:
        error = _from_form(frame.load(form))
        if str(error) == failure.message or form is failure.forms[-1]:
            return _with_text(error, failure.message + failure.origin)
        return None

    for form in failure.forms:
        if (error := _attempt(partial(from_pickle, form), None)) is not None:
            return error
    return RuntimeError(f"{failure.kind}: {failure.message}{failure.origin}")


def duplicate(error: BaseException) -> Exception:
    """A copy of a stored error. Raising the original would keep the raiser's locals alive in it."""
    return rebuild(describe(error))


def _attempt(function: Callable[[], T], otherwise: T) -> T:
    """Return `otherwise` if the function raises, as an exception's own methods may.

    Only Ctrl-C on the main thread is passed on.
    """
    try:
        return function()
    except BaseException as raised:
        on_main = threading.current_thread() is threading.main_thread()
        if on_main and isinstance(raised, KeyboardInterrupt):
            raise
        return otherwise


def _pickled(make: Callable[[], object], receiver: Receiver) -> bytes:
    return frame.to_bytes(pack(make(), receiver))


def _origin(error: BaseException, message: str, worker: str) -> str:
    """An error that comes up through nested calls has the deeper tracebacks in its message."""
    frames = error.__traceback__
    while frames and str(frames.tb_frame.f_globals.get("__name__")).startswith(_OUR_MODULES):
        frames = frames.tb_next
    first_part, passed_on, _ = message.partition(_ON)
    if passed_on and (frames is None or len(message) > _LONGEST_HISTORY):
        return ""
    text = "".join(traceback.format_exception(type(error), error, frames))
    return f"\n\nOn {worker}:\n{text.replace(message, first_part).rstrip()}"


def _from_form(form: Any) -> Exception:
    if not isinstance(form, tuple):
        return cast(Exception, form)
    kind, args, attributes = form
    error: Exception = kind.__new__(kind)  # its __init__ may want other arguments than it keeps
    error.args = args
    vars(error).update(attributes)
    return error


def _with_text(error: Exception, text: str) -> Exception:
    if str(error) == text:
        return error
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
    subclass = stand_in_for(
        type(error),
        (type(error),),
        __str__=lambda _: text,
        __reduce__=lambda _: (_restore, (describe(error), text)),
    )
    return copy_as(subclass, error)


def _restore(failure: RemoteException, text: str) -> Exception:
    return rebuild(failure._replace(origin=text.removeprefix(failure.message)))
