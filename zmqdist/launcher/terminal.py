"""Gives a rank's output a terminal of its own when the launcher's is one, so that programs such as
progress bars behave as they would without the launcher."""

import contextlib
import fcntl
import os
import struct
import sys
import termios
from collections.abc import Iterator
from typing import Any

_SIZE = struct.Struct("HHHH")  # rows, columns, and two fields for pixels
_OUTPUT_FLAGS = 1


def is_terminal(stream: Any) -> bool:
    try:
        return bool(stream.isatty()) and os.isatty(stream.fileno())
    except (AttributeError, OSError, ValueError):  # it is closed, missing, or not a real file
        return False


def open_output(stream_name: str, margin: int) -> tuple[int, int]:
    """The launcher's end and the rank's: of a terminal, `margin` columns narrower, or of a pipe."""
    if not is_terminal(getattr(sys, stream_name)):
        return os.pipe()
    ours, theirs = os.openpty()
    settings = termios.tcgetattr(theirs)
    settings[_OUTPUT_FLAGS] &= ~termios.OPOST  # the real terminal translates the newlines
    termios.tcsetattr(theirs, termios.TCSANOW, settings)
    copy_size(stream_name, ours, margin)
    return ours, theirs


def copy_size(stream_name: str, fd: int, margin: int) -> None:
    """Does nothing unless both are terminals."""
    with contextlib.suppress(OSError):
        columns, rows = os.get_terminal_size(getattr(sys, stream_name).fileno())
        fcntl.ioctl(fd, termios.TIOCSWINSZ, _SIZE.pack(rows, max(columns - margin, 0), 0, 0))


def is_in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


@contextlib.contextmanager
def restoring_settings() -> Iterator[None]:
    """A rank that is killed at a prompt would leave the terminal without echo."""
    settings = termios.tcgetattr(0) if os.isatty(0) and is_in_foreground() else None
    try:
        yield
    finally:
        if settings and is_in_foreground():
            termios.tcsetattr(0, termios.TCSANOW, settings)
