"""A breakpoint on one rank, while the others wait."""

from __future__ import annotations

import functools
import itertools
import sys

from zmqdist.api.collectives import barrier
from zmqdist.api.groups import require_member
from zmqdist.base.units import Timeout, to_seconds
from zmqdist.process_group import checks

_calls = itertools.count(1)


def breakpoint(rank: int = 0, skip: int = 0, timeout_s: Timeout | None = 3600) -> None:
    """Enter pdb on one rank. Every rank calls this, and the others wait until that one goes on.

    Args:
        rank: The global rank to debug.
        skip: Do nothing in the first so many calls of this function, as in a loop.
        timeout_s: How long the others wait, in place of the group's timeout.

    Raises:
        RuntimeError: The job has no standard input to read commands from.
        DistTimeoutError: On the other ranks, `timeout_s` has passed.
    """
    world = require_member(None)
    checks.group_rank(world.global_ranks, "rank", rank, None)
    if next(_calls) <= skip:
        return
    meet = functools.partial(barrier, timeout=None if timeout_s is None else to_seconds(timeout_s))
    if rank != world.rank:
        meet()
        return
    from zmqdist.diagnostics.debugger import Debugger

    Debugger(on_resume=meet).set_trace(sys._getframe(1))
