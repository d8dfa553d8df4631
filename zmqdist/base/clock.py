"""The kernel's clocks.

Test tools such as freezegun replace `time.monotonic` and `time.time` wherever they find them. A
deadline on a frozen clock never comes, and its times mean nothing to the engine or to other ranks.
"""

import time
from functools import partial

monotonic = partial(time.clock_gettime, time.CLOCK_MONOTONIC)
monotonic_ns = partial(time.clock_gettime_ns, time.CLOCK_MONOTONIC)
since_epoch = partial(time.clock_gettime, time.CLOCK_REALTIME)
