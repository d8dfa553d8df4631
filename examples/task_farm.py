"""Rank 0 hands out tasks to whichever worker is free, and finishes them all if workers die.

    zmqdist run -n 4 --keep-going examples/task_farm.py --kill 2

A death ends the group on every rank. The survivors then form a new one, and rank 0 first reads the
results that are still waiting in the old one. So only tasks that were not finished are run again.
"""

import argparse
import contextlib
import os
import signal
from collections import deque

import zmqdist as dist

TASK, STOP = 0, 1  # tags
STEP = 5000


def count_primes(task):
    numbers = range(max(2, task * STEP), (task + 1) * STEP)
    return sum(all(n % d for d in range(2, int(n**0.5) + 1)) for n in numbers)


def hand_out(group, tasks, results):
    todo = deque(task for task in tasks if task not in results)
    workers = dist.get_process_group_ranks(group)[1:]
    while todo and not workers:
        task = todo.popleft()
        results[task] = count_primes(task)
    free = deque(workers)
    while len(results) < len(tasks):
        while todo and free:
            dist.send_value(todo.popleft(), free.popleft(), group, TASK)
        worker = dist.probe(group=group).source
        results.update(dist.recv_value(worker, group))
        free.append(worker)
    for worker in workers:
        dist.send_value(None, worker, group, STOP)


def work(group, doomed):
    while dist.probe(0, group).tag == TASK:
        task = dist.recv_value(0, group, TASK)
        if doomed:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.send_value({task: count_primes(task)}, 0, group)


def regroup(ranks, error):
    """A group of the ranks that are left, although more may die while it forms."""
    while 0 not in error.ranks:
        ranks = [rank for rank in ranks if rank not in error.ranks]
        try:
            return dist.new_group(ranks)
        except dist.PeerFailedError as another:
            error = another
    raise error


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tasks", type=int, default=40)
    parser.add_argument("--kill", type=int, nargs="*", default=[], help="workers that die at work")
    options = parser.parse_args()

    dist.init_process_group()
    rank, group, results = dist.get_rank(), dist.group.WORLD, {}
    while True:
        try:
            if rank == 0:
                hand_out(group, range(options.tasks), results)
            else:
                work(group, rank in options.kill)
            dist.barrier(group)  # no rank leaves while another may still need it to regroup
            break
        except dist.PeerFailedError as error:
            failed, group = group, regroup(dist.get_process_group_ranks(group), error)
            with contextlib.suppress(dist.PeerFailedError):  # raised once nothing is left
                while rank == 0:
                    results.update(dist.recv_value(group=failed))
    if rank == 0:
        print(f"{len(results)} tasks found {sum(results.values())} primes")


if __name__ == "__main__":
    main()
