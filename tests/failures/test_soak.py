import os
import random
import time

import numpy as np
import pytest

import zmqdist as dist
from tests.jobs import options_for

ROUNDS = int(os.environ.get("SOAK_ROUNDS", "10000000"))

# A sleeper also wakes to look at its peers, which would turn a lost wake-up into a mere stall.
# Here it looks so seldom that such a stall cannot be mistaken for a busy machine.
LOOK_SECONDS = 20


def usage():
    """Library pages are left out: the kernel may evict them, which would hide a leak."""
    with open("/proc/self/status") as status:
        kibs = [line.split()[1] for line in status if line.startswith(("RssAnon", "RssShmem"))]
    return 1024 * sum(map(int, kibs)), len(os.listdir("/proc/self/fd"))


def soak(calls):
    """Every call takes at least one round."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    options = options_for("segment", 10 * LOOK_SECONDS)
    options._first_round = 2**32 - calls // 2
    dist.destroy_process_group()
    dist.init_process_group(pg_options=options)
    dist.group.WORLD._member.communicator.detector.pause = LOOK_SECONDS

    rank, size = dist.get_rank(), dist.get_world_size()
    total = size * (size + 1) // 2
    common, own = random.Random(0), random.Random(rank + 1)
    small, large = np.arange(1, 9), np.arange(1, 1500)  # one mailbox; several chunks
    longest, samples, last = 0.0, [], time.monotonic()
    for number in range(1, calls + 1):
        if own.random() < 1 / 2000:  # the others fall asleep, some of them past their first look
            time.sleep(own.choice([own.uniform(0, 0.001), own.uniform(0.004, 0.012)]))
        draw = common.random()
        base = (large if draw < 0.02 else small) * number
        array = base * (rank + 1)
        if draw < 0.6:
            dist.all_reduce(array)
            factor = total
        else:
            dist.broadcast(array, number % size)
            factor = number % size + 1
        assert array.tobytes() == (base * factor).tobytes(), f"a wrong result in call {number}"
        if draw > 0.99:
            dist.send(array + rank, (rank + 1) % size)
            dist.recv(base, (rank - 1) % size)
            assert np.array_equal(base, array + (rank - 1) % size)

        now = time.monotonic()
        longest, last = max(longest, now - last), now
        assert longest < LOOK_SECONDS / 2, f"a wake-up was lost in call {number}"
        if number % (calls // 10) == 0:
            samples.append(usage())
    return longest, samples


@pytest.mark.soak
@pytest.mark.parametrize("size", [2, 4])  # a pair swaps its slots; four crowd two cores
@pytest.mark.timeout(0)  # every wait has its own limit
def test_rounds_across_the_counters_wrap_lose_no_wake_up_and_use_nothing_up(capsys, size):
    start = time.monotonic()
    results = dist.launch(soak, size, (ROUNDS,))
    growth = max(samples[-1][0] - samples[0][0] for _, samples in results)
    with capsys.disabled():
        print(
            f"\n{ROUNDS} calls on {size} ranks in {time.monotonic() - start:.0f} s; longest call "
            f"{max(longest for longest, _ in results):.3f} s; memory grew by {growth} B at most"
        )
    assert growth < 2**20
    for _, samples in results:
        assert len({descriptors for _, descriptors in samples}) == 1
