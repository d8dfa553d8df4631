"""The errors of zmqdist. All of them survive pickling."""

from collections.abc import Iterable
from types import ModuleType


class _Base(RuntimeError):
    """Python lets a class gain bases later only if its first base is not a built-in class."""


class DistError(_Base):
    """The base of all zmqdist's errors. A wrong argument raises `ValueError` or `TypeError`.

    Once torch has been imported, each error is also torch.distributed's error of the same name.
    """


class DistStoreError(DistError):
    """A store timed out or refused a request."""


class QueueEmptyError(DistStoreError):
    """A store's `queue_pop(block=False)` found its queue empty."""


class DistNetworkError(DistError):
    """A store's server cannot be reached, or its address cannot be used."""


class DistBackendError(DistError):
    """A group cannot be formed, or cannot do what was asked."""


class MismatchError(DistBackendError):
    """The ranks made calls that do not fit together. No buffer changed, and the group is usable."""


class RanksError(DistBackendError):
    """The base of the errors that some ranks caused.

    Args:
        message: What happened.
        ranks: The global ranks at fault.
    """

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = sorted(set(ranks))


class PeerFailedError(RanksError):
    """A rank that this call needs has died or left. The group cannot be used any more.

    Attributes:
        ranks: The global ranks that were the first cause, in order. A rank that left only because
            of that same failure is not among them.
    """


class DistTimeoutError(RanksError):
    """Some ranks were alive, but did not do their part in time.

    Attributes:
        ranks: The global ranks that were late, in order.
    """


class ProcessFailedError(DistError):
    """A rank that `launch` or `spawn` started has raised or died.

    Args:
        message: What happened, with the rank's traceback if it has one.
        rank: The rank that failed first. It is kept as an attribute.
        exitcode: Its exit code, or minus the signal that ended it. It is kept as an attribute.
    """

    def __init__(self, message: str, rank: int = -1, exitcode: int = 1) -> None:
        super().__init__(message)
        self.rank = rank
        self.exitcode = exitcode


def derive_from_namesakes(module: ModuleType) -> None:
    """Make each error a subclass of the one with its name in `module`, which is torch.distributed.

    The classes cannot be declared that way, because importing zmqdist must not import torch.
    """
    for ours in (DistError, DistStoreError, QueueEmptyError, DistNetworkError, DistBackendError):
        theirs = getattr(module, ours.__name__)
        if not issubclass(ours, theirs):
            ours.__bases__ += (theirs,)


def name_ranks(ranks: Iterable[int]) -> str:
    """For messages: "rank 2", or "ranks 0, 1 and 3"."""
    *first, last = sorted(set(ranks))
    return f"ranks {', '.join(map(str, first))} and {last}" if first else f"rank {last}"
