"""The environment variables that zmqdist reads, so that a misspelt one does not pass in silence."""

import contextlib
import os

from zmqdist.base.units import read_seconds, to_bytes, variable

KNOWN = (
    "ZMQDIST_GROUP_TIMEOUT",
    "ZMQDIST_HOST_ID",
    "ZMQDIST_PIN",
    "ZMQDIST_PORTABLE",
    "ZMQDIST_REPLACE_GLOO",
    "ZMQDIST_RUNTIME_DIR",
    "ZMQDIST_SHM_THRESHOLD",
    "ZMQDIST_STORE",
    "ZMQDIST_THREADS",
    "ZMQDIST_TRACE",
)
_OFF, _ON = ("0", "false", "no", "off"), ("1", "true", "yes", "on")
_TRACE_NAME = "zmqdist-trace.json"


def path_variable(name: str) -> str | None:
    """A relative path is made absolute once, in the environment. It then means the same after
    `chdir`, and in the processes that this one starts."""
    path = variable(name)
    if path and not os.path.isabs(path):
        path = os.environ[name] = os.path.abspath(os.path.expanduser(path))
    return path


def trace_variable() -> str | None:
    """The trace's file. A folder, which is made if it ends in a slash, gets one of a fixed name."""
    text = variable("ZMQDIST_TRACE")
    if text is None or text.lower() in _OFF:
        return None
    path = os.path.expanduser("." if text.lower() in _ON else text)
    if path.endswith("/") or os.path.isdir(path):
        with contextlib.suppress(OSError):  # opening the file will say what is wrong
            os.makedirs(path, exist_ok=True)
        path = os.path.join(path, _TRACE_NAME)
    path = os.environ["ZMQDIST_TRACE"] = os.path.abspath(path)
    return path


def shm_threshold_variable() -> int | None:
    text = variable("ZMQDIST_SHM_THRESHOLD")
    return None if text is None else to_bytes(text, "ZMQDIST_SHM_THRESHOLD")


def group_timeout_variable() -> float | None:
    text = variable("ZMQDIST_GROUP_TIMEOUT")
    return None if text is None else read_seconds(text, "ZMQDIST_GROUP_TIMEOUT")


def replace_gloo_variable() -> bool:
    text = variable("ZMQDIST_REPLACE_GLOO") or "0"
    if text.lower() not in _OFF + _ON:
        raise ValueError(f"ZMQDIST_REPLACE_GLOO must be 1 or 0, not {text!r}")
    return text.lower() in _ON


def misspellings() -> list[str]:
    """A sentence for each variable that is nearly one of ours, or has a value that is not."""
    sentences = []
    portable = (variable("ZMQDIST_PORTABLE") or "0").lower()
    if portable not in _OFF + _ON:
        sentences.append(f"ZMQDIST_PORTABLE={portable} has no effect; write 1 or 0")
    for name in os.environ:
        if name.upper().startswith("ZMQ") and name not in KNOWN:
            import difflib

            for meant in difflib.get_close_matches(name.upper(), KNOWN, n=1, cutoff=0.85):
                sentences.append(f"{name} has no effect; did you mean {meant}?")
    return sentences
