"""Sets the handler for Ctrl-C, which `Ranks` does around every task, on both sides."""

import importlib
import signal
from typing import Any

# The public functions try to turn each handler into an enum, which takes ten times as long.
_signal = importlib.import_module("_signal")


def handler() -> Any:
    return _signal.getsignal(signal.SIGINT)


def set_handler(new: Any) -> None:
    _signal.signal(signal.SIGINT, new)
