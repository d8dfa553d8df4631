"""The process-wide settings that a program has made, which hold in its ranks too.

A child of torch's `spawn` gets them by running the script again. A rank does not run the script, so
they are read here and set there. A library's setting is sent only once it differs from its default,
so that no rank imports a library for nothing.
"""

from __future__ import annotations

import builtins
import logging
import operator
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from zmqdist.launcher import logging_settings
from zmqdist.private.cpython import encoded_variables


class _Setting(NamedTuple):
    module: str
    default: object
    get: Callable[[Any], object]
    set: Callable[[Any, Any], object]


def _pair(module: str, default: object, getter: str, setter: str) -> _Setting:
    """A setting that has a function to read it and one to write it."""
    return _Setting(
        module,
        default,
        operator.methodcaller(getter),
        lambda loaded, value: operator.attrgetter(setter)(loaded)(value),
    )


def _print_options(numpy: Any) -> object:
    options = numpy.get_printoptions()
    return {name: options[name] for name in _NUMPY_PRINTING}


def _decimal_context(decimal: Any) -> object:
    return decimal.getcontext().prec, decimal.getcontext().rounding


def _set_decimal_context(decimal: Any, value: tuple[int, str]) -> None:
    decimal.getcontext().prec, decimal.getcontext().rounding = value


_NUMPY_ERRORS = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}
_NUMPY_PRINTING = {
    "precision": 8,
    "threshold": 1000,
    "edgeitems": 3,
    "linewidth": 75,
    "suppress": False,
    "sign": "-",
    "floatmode": "maxprec",
}
_LIBRARY_SETTINGS = {
    "recursion limit": _pair("sys", 1000, "getrecursionlimit", "setrecursionlimit"),
    "decimal": _Setting("decimal", (28, "ROUND_HALF_EVEN"), _decimal_context, _set_decimal_context),
    "numpy errors": _Setting(
        "numpy", _NUMPY_ERRORS, lambda np: np.geterr(), lambda np, value: np.seterr(**value)
    ),
    "numpy printing": _Setting(
        "numpy", _NUMPY_PRINTING, _print_options, lambda np, value: np.set_printoptions(**value)
    ),
    "torch dtype": _Setting(
        "torch",
        "torch.float32",
        lambda torch: str(torch.get_default_dtype()),
        lambda torch, name: torch.set_default_dtype(getattr(torch, name.removeprefix("torch."))),
    ),
    "torch matmul": _pair(
        "torch", "highest", "get_float32_matmul_precision", "set_float32_matmul_precision"
    ),
    "torch determinism": _pair(
        "torch", 0, "get_deterministic_debug_mode", "set_deterministic_debug_mode"
    ),
    "torch gradients": _pair("torch", True, "is_grad_enabled", "set_grad_enabled"),
    "torch anomalies": _pair("torch", False, "is_anomaly_enabled", "autograd.set_detect_anomaly"),
    "jax x64": _Setting(
        "jax",
        False,
        lambda jax: jax.config.jax_enable_x64,
        lambda jax, value: jax.config.update("jax_enable_x64", value),
    ),
}


_LAUNCHERS_VARIABLES = frozenset(
    ["RANK", "LOCAL_RANK", "ROLE_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "ZMQDIST_STORE"]
)


class SentSettings:
    """The launcher's record of what its ranks have been told. Make it when they start."""

    def __init__(self) -> None:
        self._sent: dict[object, object] = {k: s.default for k, s in _LIBRARY_SETTINGS.items()}
        self._sent |= {"folder": _folder(), "variables": encoded_variables()}
        self._loggers = logging_settings.Watch()
        self._found: dict[object, object] = {}

    def changes(self) -> dict[object, object]:
        """To pickle, and to pass to `apply` in each rank. `confirm` them once that has happened.

        They may hold the program's own objects, such as a logging filter.
        """
        self._found = {k: now for k, now in self._current().items() if self._sent.get(k) != now}
        return {key: self._to_send(key, now) for key, now in self._found.items()}

    def confirm(self) -> None:
        self._sent |= self._found
        self._found = {}

    def _current(self) -> dict[object, object]:
        current: dict[object, object] = {
            "folder": _folder(),
            "variables": encoded_variables(),
            "warnings": list(warnings.filters),
            ("logging", None): logging.root.manager.disable,
        }
        for name, setting in _LIBRARY_SETTINGS.items():
            if loaded := sys.modules.get(setting.module):
                try:
                    current[name] = setting.get(loaded)
                except (AttributeError, RuntimeError):
                    continue  # another thread is importing it, or torch refuses mixed settings
        for name, logger in self._loggers.current().items():
            current["logging", name] = logger
        return current

    def _to_send(self, key: object, now: Any) -> object:
        if key == "warnings":
            return _by_name(now)
        if key == "variables":
            before: Any = self._sent[key]
            names = {os.fsdecode(name) for name, _ in now.items() ^ before.items()}
            return {name: os.environ.get(name) for name in names - _LAUNCHERS_VARIABLES}
        return logging_settings.portable(now) if type(now) is logging_settings.Logger else now


def _folder() -> str | None:
    try:
        return os.getcwd()
    except OSError:  # it has been removed
        return None


def split_surroundings(changes: dict[object, object]) -> dict[object, object]:
    """Takes out those that are to be applied before a task's modules are imported."""
    return {key: changes.pop(key) for key in ("folder", "variables") if key in changes}


def apply(changes: dict[Any, Any]) -> None:
    for key, value in changes.items():
        if key in _LIBRARY_SETTINGS:
            setting = _LIBRARY_SETTINGS[key]
            setting.set(__import__(setting.module), value)
        elif key == "folder":
            os.chdir(value or os.curdir)
        elif key == "variables":
            for name in value:
                os.environ.pop(name, None)
            os.environ.update({name: text for name, text in value.items() if text is not None})
        elif key == ("logging", None):
            logging.disable(value)
        elif key != "warnings":
            logging_settings.set_up(key[1], value)
    if "warnings" in changes:  # last, since the imports above may warn
        _set_warning_filters(changes["warnings"])


# Warnings


def _by_name(filters: list[Any]) -> list[tuple[Any, ...]]:
    return [
        (action, message, (category.__module__, category.__qualname__), *place)
        for action, message, category, *place in filters
    ]


def _set_warning_filters(filters: list[tuple[Any, ...]]) -> None:
    warnings.resetwarnings()
    current: Any = warnings.filters
    current += [(action, text, _category(*name), *place) for action, text, name, *place in filters]


class _ByName(type):
    """A category that stands for the one with its name, whose module need not be imported."""

    def __subclasscheck__(cls, subclass: type) -> bool:
        name = cls.__module__, cls.__qualname__
        return any((base.__module__, base.__qualname__) == name for base in subclass.__mro__)


def _category(module: str, name: str) -> Any:
    if module == "builtins":
        return getattr(builtins, name)
    return _ByName(name, (Warning,), {"__module__": module, "__qualname__": name})
