"""Kills ranks at random moments: python -m tests.failures.chaos JOBS SEED FOLDER [--own-shm]

Ranks are forked from this process, which has imported everything and opened nothing. There is no
launcher to help them. Prints how the jobs ended, or fails at the first that goes wrong.
"""

import contextlib
import itertools
import json
import os
import random
import signal
import sys
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

import zmqdist as dist
from tests.jobs import TRANSPORTS, options_for
from zmqdist.host import folder, lifetime

RENDEZVOUS_SECONDS = 2  # a rank killed before it has announced itself is noticed only by this
HANG_SECONDS = 20


class Plan(NamedTuple):
    seed: int
    size: int
    transport: str | None
    scheme: str
    victims: list[int]
    in_rendezvous: bool
    delay: float


def plan_for(seed):
    rng = random.Random(seed)
    size = rng.randint(2, 5)
    victims = list(range(size)) if rng.random() < 0.15 else [rng.randrange(size)]
    transport, scheme = rng.choice([None, *TRANSPORTS]), rng.choice(["env", "file"])
    return Plan(seed, size, transport, scheme, victims, rng.random() < 0.35, rng.uniform(0, 0.08))


def step(number, rng, group):
    """One random call, checked. Every rank draws the same numbers."""
    rank, size = group.rank(), group.size()
    base = np.arange(int(2 ** rng.uniform(0, 16))) + number
    mine, root, kind = base * (rank + 1), rng.randrange(size), rng.randrange(10)
    if kind < 2:
        if work := dist.all_reduce(mine, group=group, async_op=bool(kind)):
            work.wait()
        return mine, base * (size * (size + 1) // 2)
    if kind == 2:
        dist.broadcast(mine, root, group)
        return mine, base * (root + 1)
    if kind == 3:
        return dist.all_gather_values(mine, group), [base * (r + 1) for r in range(size)]
    if kind == 4:
        return dist.share(mine if rank == root else None, root, group), base * (root + 1)
    if kind == 5:
        inbox, source = np.empty_like(base), (rank - 1) % size
        work = dist.isend(mine, (rank + 1) % size, group)
        dist.recv(inbox, source, group)
        work.wait()
        return inbox, base * (source + 1)
    if kind in (6, 7, 8):
        return overlapping_requests(base, group, way=kind - 6)
    parts = [np.empty_like(base) for _ in range(size)]
    dist.all_gather(parts, mine, group)
    return parts, [base * (r + 1) for r in range(size)]


def overlapping_requests(base, group, way):
    """Two collectives and a halo at once, finished by waiting, by polling or through callbacks."""
    rank, size = group.rank(), group.size()
    total, largest, inbox, source = base * (rank + 1), base + rank, base * 0, (rank - 1) % size
    works = [
        dist.irecv(inbox, source, group),
        dist.all_reduce(total, group=group, async_op=True),
        dist.isend(base * rank, (rank + 1) % size, group),
        dist.all_reduce(largest, dist.ReduceOp.MAX, group, async_op=True),
    ]
    for work in reversed(works):
        while way == 1 and not work.is_completed():
            time.sleep(0.0002)
        work.get_future().then(lambda done: done.value()).wait() if way == 2 else work.wait()
    expected = [base * (size * (size + 1) // 2), base + size - 1, base * source]
    return [total, largest, inbox], expected


def live(plan, rank, scratch):
    """Work until a call fails; return where and how."""
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")  # they only name the job
    url = "env://" if plan.scheme == "env" else f"file://{scratch}/store-{plan.seed}"
    stage, rng = "rendezvous", random.Random(plan.seed)
    try:
        options = options_for(plan.transport, RENDEZVOUS_SECONDS)
        dist.init_process_group(None, url, None, plan.size, rank, pg_options=options)
        stage = "new_group"
        group = dist.new_group(timeout=10 * HANG_SECONDS)
        stage = "work"
        Path(scratch, f"working-{rank}").touch()
        for number in itertools.count():
            assert np.array_equal(*step(number, rng, group)), f"a wrong result in step {number}"
    except (dist.PeerFailedError, dist.DistTimeoutError) as error:
        return [stage, type(error).__name__, error.ranks, str(error)]


def fork(plan, rank, scratch):
    if pid := os.fork():
        return pid
    try:
        signal.alarm(2 * HANG_SECONDS)  # in case the parent is killed
        Path(scratch, f"outcome-{rank}").write_text(json.dumps(live(plan, rank, scratch)))
        lifetime.close_all()  # as at a normal exit
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def reap(running):
    codes, deadline = {}, time.monotonic() + HANG_SECONDS
    while running:
        assert time.monotonic() < deadline, f"ranks {list(running)} hang"
        time.sleep(0.002)
        for rank, pid in list(running.items()):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                codes[rank] = os.waitstatus_to_exitcode(status)
                del running[rank]
    return codes


def run(plan, scratch):
    """Returns how the job ended."""
    running = {rank: fork(plan, rank, scratch) for rank in range(plan.size)}
    try:
        deadline = time.monotonic() + HANG_SECONDS
        while not plan.in_rendezvous and len(list(scratch.glob("working-*"))) < plan.size:
            assert time.monotonic() < deadline, "the job never began its work"
            time.sleep(0.002)
        time.sleep(plan.delay)
        for number in [signal.SIGSTOP] * (len(plan.victims) > 1) + [signal.SIGKILL]:
            for rank in plan.victims:
                os.kill(running[rank], number)
        codes = reap(running)
    finally:
        for pid in running.values():
            os.kill(pid, signal.SIGKILL)

    assert codes == {rank: -9 if rank in plan.victims else 0 for rank in range(plan.size)}, codes
    ending = "every process killed"
    for rank in set(codes) - set(plan.victims):
        stage, error, blamed, _ = outcome = json.loads((scratch / f"outcome-{rank}").read_text())
        assert blamed == plan.victims, outcome
        assert error == "PeerFailedError" or stage == "rendezvous", outcome
        ending = f"{error} in {stage}"
    return ending


def main(jobs, seed, scratch, own_shm):
    warnings.simplefilter("error")
    for name in dist.__all__:
        getattr(dist, name)
    endings = Counter()
    for plan in map(plan_for, range(seed, seed + jobs)):
        try:
            endings[run(plan, scratch)] += 1
            folder.sweep()  # the first thing that the next job does
            assert not os.path.exists(folder.path()), os.listdir(folder.path())
            if own_shm:
                status = os.statvfs("/dev/shm")
                assert (os.listdir("/dev/shm"), status.f_bfree) == ([], status.f_blocks)
            with contextlib.suppress(ChildProcessError):
                raise AssertionError(f"a process is left: {os.waitpid(-1, os.WNOHANG)}")
        except BaseException:
            print(plan, file=sys.stderr)
            raise
        for path in scratch.iterdir():
            path.unlink()
    print(json.dumps(endings))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]), "--own-shm" in sys.argv)
