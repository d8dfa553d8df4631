"""A job that loses a rank and finishes without it.

    zmqdist run -n 4 --keep-going examples/survivors.py

The ranks sum squares, a batch at a time. Half way, rank 1 is killed. The others form a new group
and share out its work. The exit status still reports the death.
"""

import os
import signal

import numpy as np

import zmqdist as dist

BATCHES, BATCH = 6, 10_000

dist.init_process_group()
me = dist.get_rank()
members = list(range(dist.get_world_size()))
group = dist.group.WORLD
totals = [0]  # the running total before each batch

while len(totals) <= BATCHES:
    batch = len(totals) - 1
    if me == 1 and batch == BATCHES // 2:
        os.kill(os.getpid(), signal.SIGKILL)

    numbers = np.arange(batch * BATCH, (batch + 1) * BATCH)[members.index(me) :: len(members)]
    part = np.array([np.sum(numbers**2)])
    try:
        dist.all_reduce(part, group=group)
        totals.append(totals[-1] + int(part[0]))
    except dist.PeerFailedError as error:
        print(f"batch {batch}: {error}")
        members = [rank for rank in members if rank not in error.ranks]
        group = dist.new_group(members)  # only its members take part

        # A call may succeed on some ranks and fail on others: go back to what all have finished.
        del totals[min(dist.all_gather_values(len(totals), group)) :]

if me == members[0]:
    print(f"total {totals[-1]} from {len(members)} ranks")
