"""Running a test's code on real ranks.

Every rank imports this module, so pytest, which would double a rank's start, is imported late.
"""

import gc
import importlib.util
import warnings

import zmqdist as dist
from zmqdist.process_group.options import Options

# Settings under which nearly every payload takes one transport. Chunks are tiny, so that small
# arrays reach the code for many chunks, slices and streaming.
TRANSPORTS = {
    "zmq": ("1 TiB", {}),
    "mailbox": (0, {"mailbox": 2**20, "slot": 2**20, "eager_ring": 2**18, "kernel_from": 2**40}),
    "segment": (
        0,
        {
            "mailbox": 1024,
            "slot": 4096,
            "wide_slot": 8192,
            "slice_from": 8192,
            "stream_from": 16384,
            "eager_ring": 256,
            "bulk_ring": 4096,
            "direct_from": 2048,
            "kernel_from": 8192,
            "fan_in": 2,
        },
    ),
}


def needs(*modules):
    """Skips a test unless these are installed, without the time that importing them takes."""
    import pytest

    missing = [name for name in modules if not importlib.util.find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}")


def options_for(transport=None, timeout=60, **sizes):
    threshold, preset = TRANSPORTS[transport] if transport else (None, {})
    options = Options(timeout, threshold)
    options._sizes = preset | sizes
    return options


class RankPool:
    """Ranks that tests share, because starting them costs more than most tests do.

    Every test gets a new default group. Ranks on which a test has failed are not used again.
    """

    def __init__(self):
        self._ranks = {}

    def run(self, size, function, *args):
        key = size, function.__module__  # RPC tests keep theirs apart from the others'
        ranks = self._ranks.pop(key, None) or dist.start(size)
        try:
            results = ranks.run(function, *args)
        except BaseException:
            ranks.close()
            raise
        self._ranks[key] = ranks
        return results

    def close(self):
        while self._ranks:
            self._ranks.popitem()[1].close()


RANK_POOL = RankPool()


def on_ranks(size, function, *args, transport=None, timeout=60):
    """The results of `function(*args)` on shared ranks, which treat warnings as errors."""
    return RANK_POOL.run(size, _on_shared_rank, function, args, transport, timeout)


def on_new_ranks(size, function, *args, transport=None, timeout=60):
    """The same in processes of their own, for a test that ends them or changes their settings."""
    return dist.launch(_on_rank, size, (function, args, transport, timeout), timeout=100)


def on_each_rank(size, transports=(), timeout=30):
    """Makes a test of `scenario(rank, size)`, which runs once for each of the `transports`."""

    def decorate(scenario):
        def test(rank_pool, transport=None):
            # The ranks import the test's module, where the scenario's name now means the test.
            rank_pool.run(size, _on_shared_rank, _play, (test,), transport, timeout)

        if transports:
            import pytest

            test.__defaults__ = None
            pytest.mark.parametrize("transport", transports)(test)
        test.__module__, test.__qualname__ = scenario.__module__, scenario.__qualname__
        test.scenario = scenario
        return test

    return decorate


def _play(test):
    test.scenario(dist.get_rank(), dist.get_world_size())
    dist.barrier()


def _on_rank(function, args, transport, timeout):
    warnings.simplefilter("error")
    gc.freeze()  # or each collection, and the exit, walks all that has been imported
    if dist.is_initialized():
        dist.destroy_process_group()
    dist.init_process_group(pg_options=options_for(transport, timeout))
    return function(*args)


def _on_shared_rank(*arguments):
    result = _on_rank(*arguments)
    if dist.is_initialized():
        dist.destroy_process_group()
    return result
