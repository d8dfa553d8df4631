"""A group's settings."""

import copy
from typing import Any

from zmqdist.base.units import Timeout, to_bytes, to_seconds
from zmqdist.host.variables import group_timeout_variable, shm_threshold_variable
from zmqdist.transports.tuning import DEFAULT_THRESHOLD

DEFAULT_TIMEOUT = 1800.0


class Options:
    """A group's settings, to pass as `pg_options`.

    An explicit `timeout=` or `shm_threshold=` argument overrides the setting here.

    Args:
        timeout: Seconds or a `timedelta` that bound every wait for another rank; 0 for no limit.
        shm_threshold: Payloads below this size go through ZeroMQ; `ZMQDIST_SHM_THRESHOLD` if None.
    """

    def __init__(
        self, timeout: Timeout = DEFAULT_TIMEOUT, shm_threshold: int | str | None = None
    ) -> None:
        self._timeout = timeout
        self.shm_threshold = shm_threshold
        self._threads = 1  # accepted for scripts written for gloo; it has no effect
        self._sizes: dict[str, int] = {}  # overrides of the transport table, for tests and sweeps
        self._first_round = 0

    @property
    def seconds(self) -> float:
        """The timeout in seconds, which is infinite if there is no limit."""
        return to_seconds(self._timeout)

    @property
    def threshold(self) -> int:
        """The threshold in bytes, from this object, else the environment, else the default."""
        if self.shm_threshold is not None:
            return to_bytes(self.shm_threshold, "shm_threshold")
        threshold = shm_threshold_variable()
        return DEFAULT_THRESHOLD if threshold is None else threshold


def resolve_options(
    given: Any, timeout: Timeout | None, shm_threshold: int | str | None = None
) -> Options:
    """Merge `pg_options` with the arguments that override it, into a checked copy."""
    if given is None:
        from_launcher = group_timeout_variable()
        options = Options(DEFAULT_TIMEOUT if from_launcher is None else from_launcher)
    elif isinstance(given, Options):
        options = copy.copy(given)
    elif hasattr(given, "_timeout"):  # torch's own
        options = Options(given._timeout)
    else:
        raise TypeError(f"pg_options must be ProcessGroup.Options, not {type(given).__name__}")
    options._timeout = options.seconds if timeout is None else to_seconds(timeout)
    if shm_threshold is not None:
        options.shm_threshold = shm_threshold
    options.shm_threshold = options.threshold
    return options
