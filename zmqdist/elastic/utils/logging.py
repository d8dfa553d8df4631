"""A logger named for its caller."""

import logging
import sys

__all__ = ["get_logger"]


def get_logger(name: str | None = None) -> logging.Logger:
    """The logger called `name`, or else the one named for the calling module."""
    return logging.getLogger(name or sys._getframe(1).f_globals.get("__name__"))
