"""Reads a program's logging configuration, and sets up the same in a rank; see settings.py."""

from __future__ import annotations

import contextlib
import functools
import logging
import operator
import sys
import warnings
from typing import Any, NamedTuple

from zmqdist.launcher.inheritance import MADE_AFRESH
from zmqdist.private.cpython import formatter_arguments
from zmqdist.serialization.definitions import STRANGER
from zmqdist.serialization.modules import is_library
from zmqdist.serialization.pickling import pack

_FIELDS = operator.attrgetter("level", "propagate", "disabled", "handlers", "filters")


class _Handler(NamedTuple):
    """What a rank needs to write the same lines to the same place."""

    stream: str | None
    file: str | None
    level: int
    layout: tuple[str | None, str | None, str]
    formatter: logging.Formatter | None
    """If it is of a class of its own."""
    filters: tuple[Any, ...]


class Logger(NamedTuple):
    level: int = logging.NOTSET
    propagates: bool = True
    is_disabled: bool = False
    handlers: tuple[_Handler, ...] = ()
    filters: tuple[Any, ...] = ()


class Watch:
    """Libraries make hundreds of loggers, so this looks closely only after one has changed."""

    def __init__(self) -> None:
        self._count = -1
        self._loggers: list[Any] = []
        self._placeholders: list[str] = []
        """Names that only have loggers below them, and may yet get one of their own."""
        self._stand_ins: list[object] = []
        self._fields: list[tuple[Any, ...]] = []
        self._current = {logging.root.name: Logger()}
        self._with_handlers: list[logging.Logger] = []

    def current(self) -> dict[str, Logger]:
        """By name, those that have ever differed from a new logger."""
        known = logging.root.manager.loggerDict
        if self._count != len(known) or list(map(known.get, self._placeholders)) != self._stand_ins:
            known = known.copy()
            self._count, self._loggers = (
                len(known),
                [logging.root, *filter(_is_logger, known.values())],
            )
            self._placeholders = [name for name, each in known.items() if not _is_logger(each)]
            self._stand_ins = list(map(known.get, self._placeholders))
        if (fields := list(map(_FIELDS, self._loggers))) != self._fields:
            self._fields = [(*each[:3], [*each[3]], [*each[4]]) for each in fields]
            for logger in self._loggers:
                if (now := _describe(logger)) != Logger() or logger.name in self._current:
                    self._current[logger.name] = now
            self._with_handlers = [each for each in self._loggers if _has_own_handlers(each)]
        for logger in self._with_handlers:  # a handler can change without its logger
            self._current[logger.name] = _describe(logger)
        return self._current


def _is_logger(value: object) -> bool:
    return type(value) is not logging.PlaceHolder


def _has_own_handlers(logger: logging.Logger) -> bool:
    return bool(logger.handlers) and not _is_librarys(logger.name)


def _describe(logger: logging.Logger) -> Logger:
    """A library gives its own loggers their handlers and filters when a rank imports it."""
    basics = logger.level, logger.propagate, logger.disabled
    if not (logger.handlers or logger.filters) or _is_librarys(logger.name):
        return Logger(*basics)
    handlers = tuple(filter(None, map(_describe_handler, logger.handlers)))
    return Logger(*basics, handlers, tuple(logger.filters))


@functools.lru_cache(maxsize=1024)
def _is_librarys(logger: str) -> bool:
    package = logger.partition(".")[0]
    return package in sys.modules and package != "zmqdist" and is_library(package)


def _describe_handler(handler: logging.Handler) -> _Handler | None:
    """Any handler that a rank cannot share, such as one with a connection, becomes its stderr."""
    if isinstance(handler, logging.NullHandler) or type(handler).__module__.startswith("_pytest"):
        return None
    plain = logging.Formatter()
    formatter = handler.formatter or plain
    layout = formatter_arguments(formatter if isinstance(formatter, logging.Formatter) else plain)
    special = None if type(formatter) is logging.Formatter else formatter
    details = handler.level, layout, special, tuple(handler.filters)
    if isinstance(handler, logging.FileHandler):
        return _Handler(None, handler.baseFilename, *details)
    is_stdout = getattr(handler, "stream", None) in (sys.stdout, sys.__stdout__)
    return _Handler("stdout" if is_stdout else "stderr", None, *details)


def portable(logger: Logger) -> Logger:
    """Without the filters and formatters that cannot be pickled, which must not stop a job."""
    handlers = tuple(
        each._replace(
            formatter=each.formatter if _can_travel(each.formatter) else None,
            filters=tuple(filter(_can_travel, each.filters)),
        )
        for each in logger.handlers
    )
    return logger._replace(handlers=handlers, filters=tuple(filter(_can_travel, logger.filters)))


def _can_travel(value: object) -> bool:
    try:
        pack(value, STRANGER, lambda each: (tuple, ()) if type(each) in MADE_AFRESH else None)
    except Exception as error:
        warnings.warn(
            f"the ranks log without {value!r}, which cannot be pickled ({error}); "
            "add it inside the function that they run",
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    return True


_added: dict[str, tuple[list[logging.Handler], tuple[Any, ...]]] = {}
"""In a rank: the handlers and filters that each logger has been given here."""


def set_up(name: str, wanted: Logger) -> None:
    logger = logging.getLogger(name)
    logger.setLevel(wanted.level)
    logger.propagate, logger.disabled = wanted.propagates, wanted.is_disabled
    handlers, filters = _added.get(name, ([], ()))
    for handler in logger.handlers.copy() if wanted.handlers else handlers:
        logger.removeHandler(handler)
    for handler in handlers:
        with contextlib.suppress(OSError):
            handler.close()
    logger.filters = [*(each for each in logger.filters if each not in filters), *wanted.filters]
    _added[name] = list(map(_make_handler, wanted.handlers)), wanted.filters
    for handler in _added[name][0]:
        logger.addHandler(handler)


def _make_handler(wanted: _Handler) -> logging.Handler:
    handler: logging.Handler = (
        logging.FileHandler(wanted.file, encoding="utf-8", delay=True)
        if wanted.file
        else logging.StreamHandler(getattr(sys, str(wanted.stream)))
    )
    handler.setLevel(wanted.level)
    handler.setFormatter(wanted.formatter or logging.Formatter(*wanted.layout, validate=False))  # type: ignore[arg-type]
    handler.filters = list(wanted.filters)
    return handler
