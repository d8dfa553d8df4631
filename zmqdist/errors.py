"""The errors of zmqdist. All of them survive pickling."""

from collections.abc import Iterable


class DistError(RuntimeError):
    """The base of every error here. Wrong arguments raise `ValueError` or `TypeError` instead."""


class DistStoreError(DistError):
    """A store timed out or refused a request."""


class QueueEmptyError(DistStoreError):
    """`queue_pop(block=False)` found nothing."""


class DistNetworkError(DistError):
    """A store's server cannot be reached, or its address cannot be used."""


class DistBackendError(DistError):
    """A group cannot be formed, or cannot do what was asked."""


class MismatchError(DistBackendError):
    """The ranks made calls that do not fit together. No buffer changed, and the group is usable."""


class RanksError(DistBackendError):
    """An error that some ranks caused; `ranks` lists their global ranks in order."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = sorted(set(ranks))


class PeerFailedError(RanksError):
    """A rank that this call needs has died or left. `ranks` holds the first cause only."""


class DistTimeoutError(RanksError):
    """The ranks in `ranks` were alive, but did not arrive in time."""


class ProcessFailedError(DistError):
    """A launched rank failed. A negative `exitcode` is the signal that ended it."""

    def __init__(self, message: str, rank: int = -1, exitcode: int = 1) -> None:
        super().__init__(message)
        self.rank = rank
        self.exitcode = exitcode


def name_ranks(ranks: Iterable[int]) -> str:
    """For messages: "rank 2", or "ranks 0, 1 and 3"."""
    *first, last = sorted(set(ranks))
    return f"ranks {', '.join(map(str, first))} and {last}" if first else f"rank {last}"
