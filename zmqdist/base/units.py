"""Sizes, times and counts, as people write them."""

import math
import numbers
import os
import re
from datetime import timedelta

KIB, MIB, GIB = 2**10, 2**20, 2**30
Timeout = float | timedelta

_SIZE = re.compile(r"(\d+\.?\d*(?:e\d+)?|\.\d+)\s*(?:([kmgt])(i?))?(b?|bytes?)")
_DURATION = re.compile(r"(.+?)\s*(?:(ms|s|m|h)(?:ec|econd|in|inute|our|r)?s?)?")
_SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


def to_bytes(size: int | str, what: str) -> int:
    """Read 65536, "64 KiB", "64k" or "1.5MB". As in coreutils, only kB, MB and GB are decimal."""
    match = _SIZE.fullmatch(str(size).strip().lower().replace("_", ""))
    if not match or math.isinf(float(match[1])):
        raise ValueError(f"{what} must be a size such as 65536, '64 KiB' or '1MB', not {size!r}")
    number, prefix, binary, unit = match.groups()
    base: int = 1000 if unit and not binary else 1024
    return int(float(number) * base ** ("kmgt".index(prefix) + 1 if prefix else 0))


def format_bytes(size: int) -> str:
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if size >= unit:
            return f"{size / unit:.4g} {name}"
    return f"{size} B"


def to_seconds(timeout: Timeout, what: str = "timeout") -> float:
    """Zero means no limit, as in torch, and comes back as infinity."""
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real | float | int):
        raise TypeError(f"{what} must be a timedelta or a number of seconds, not {timeout!r}")
    if seconds != seconds:
        raise ValueError(f"{what} is NaN; give a number of seconds, or 0 for no limit")
    if seconds < 0:
        raise ValueError(f"{what} must not be negative, got {timeout!r}")
    return float(seconds) if 0 < seconds < 1e9 else math.inf


def to_duration(timeout: Timeout, what: str = "timeout") -> float:
    """As `to_seconds`, for the calls in which zero means not to wait at all."""
    seconds = to_seconds(timeout, what)
    return seconds if timeout else 0.0


def read_seconds(text: str, what: str) -> float:
    """Read "90", "1.5 s", "500ms", "10 min" or "2h"."""
    match = _DURATION.fullmatch(text.strip().lower())
    try:
        if match and (seconds := float(match[1]) * _SECONDS_IN[match[2] or "s"]) >= 0:
            return seconds
    except ValueError:
        pass
    raise ValueError(f"{what} must be a number of seconds, or a time such as '5 min', not {text!r}")


def to_whole(text: str, what: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise ValueError(f"{what} must be a whole number, not {text!r}") from None


def as_ascii(text: str) -> str:
    """A path or a variable, which may hold any bytes, as text that can be sent and compared."""
    return repr(os.fsencode(text))[2:-1]


def variable(name: str) -> str | None:
    """An environment variable without stray spaces; None if it is unset or blank."""
    return os.environ.get(name, "").strip() or None
