"""Running a test's code on real ranks."""

import functools
import gc
import warnings

import zmqdist as dist
from zmqdist.process_group.options import Options

# Settings under which nearly every payload takes one transport. Chunks are tiny, so that small
# arrays reach the code for many chunks, slices and streaming.
TRANSPORTS = {
    "zmq": ("1 TiB", {}),
    "mailbox": (0, {"mailbox": 2**20, "slot": 2**20, "eager_ring": 2**18}),
    "segment": (
        0,
        {
            "mailbox": 1024,
            "slot": 4096,
            "slice_from": 8192,
            "stream_from": 16384,
            "eager_ring": 256,
            "bulk_ring": 4096,
        },
    ),
}


def options_for(transport=None, timeout=60, **sizes):
    threshold, preset = TRANSPORTS[transport] if transport else (None, {})
    options = Options(timeout, threshold)
    options._sizes = preset | sizes
    return options


def on_ranks(size, function, *args, transport=None, timeout=60):
    """`function(*args)` on each rank, with warnings as errors. Returns the results."""
    return dist.launch(
        functools.partial(_rank, function, args, transport, timeout), size, timeout=100
    )


def _rank(function, args, transport, timeout):
    warnings.simplefilter("error")
    gc.freeze()  # or each collection, and the exit, walks all that has been imported
    dist.destroy_process_group()
    dist.init_process_group(pg_options=options_for(transport, timeout))
    return function(*args)
