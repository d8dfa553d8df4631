"""A logger named for its caller."""

import logging
import sys

__all__ = ["get_logger"]


def get_logger(name: str | None = None) -> logging.Logger:
    """Find a logger, as `logging.getLogger` does.

    Args:
        name: The logger's name; that of the calling module if None.

    Returns:
        A `logging.Logger`.
    """
    return logging.getLogger(name or sys._getframe(1).f_globals.get("__name__"))
