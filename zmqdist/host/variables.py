"""The environment variables that zmqdist reads, so that a misspelt one does not pass in silence."""

import os

from zmqdist.units import to_bytes, variable

KNOWN = (
    "ZMQDIST_HOST_ID",
    "ZMQDIST_PORTABLE",
    "ZMQDIST_RUNTIME_DIR",
    "ZMQDIST_SHM_THRESHOLD",
    "ZMQDIST_STORE",
    "ZMQDIST_TRACE",
)


def shm_threshold_variable() -> int | None:
    text = variable("ZMQDIST_SHM_THRESHOLD")
    return None if text is None else to_bytes(text, "ZMQDIST_SHM_THRESHOLD")


def misspellings() -> list[str]:
    """A sentence for each variable that is nearly one of ours, or has a value that is not."""
    sentences = []
    portable = (variable("ZMQDIST_PORTABLE") or "0").lower()
    if portable not in ("0", "false", "no", "off", "1", "true", "yes", "on"):
        sentences.append(f"ZMQDIST_PORTABLE={portable} has no effect; write 1 or 0")
    for name in os.environ:
        if name.upper().startswith("ZMQ") and name not in KNOWN:
            import difflib

            for meant in difflib.get_close_matches(name.upper(), KNOWN, n=1, cutoff=0.85):
                sentences.append(f"{name} has no effect; did you mean {meant}?")
    return sentences
