"""Running a test's code on worker0, while the other workers serve."""

import gc
import os
import random
import signal
import threading
import time
import warnings

import zmqdist as dist
from tests.jobs import RANK_POOL
from zmqdist import rpc
from zmqdist.rpc.agent import agent as agent_module


def current_agent():
    return agent_module.current_agent.value


def on_workers(size, function, *args, threads=16):
    return RANK_POOL.run(size, _worker, function, args, threads)[0]


def on_mortal_workers(size, function, *args):
    """The same, but the others may `vanish`."""
    dist.spawn(lambda _: _worker(function, args, 16), nprocs=size)


def _worker(function, args, threads):
    warnings.simplefilter("error")
    gc.freeze()  # or each collection, and the exit, walks all of torch
    rank = int(os.environ["RANK"])
    rpc.init_rpc(f"worker{rank}", rpc_backend_options=rpc.RpcBackendOptions(threads))
    result = function(*args) if rank == 0 else None
    rpc.shutdown()
    return result


def outstanding():
    gc.collect()
    return {what: count for what, count in current_agent().outstanding().items() if count}


def leftovers(ranks):
    """What the workers still keep, after a moment for the last messages."""
    for _ in range(100):
        found = {
            r: kept for r in ranks if (kept := rpc.rpc_sync(r, outstanding) if r else outstanding())
        }
        if not found:
            break
        time.sleep(0.03)
    return found


def delay_requests(seed):
    """From now on this worker reads each request after a random pause, so in any order."""
    agent, chance = current_agent(), random.Random(seed)
    handle = agent.on_request

    def deliver(message):
        handle(message)
        agent.reactor.wake()

    def later(*message):
        timer = threading.Timer(chance.choice([0, 0, 0.002, 0.01, 0.06]), deliver, message)
        timer.daemon = True
        timer.start()

    agent.on_request = later


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def vanish():
    """As abrupt as `die`, but the launcher lets the job go on."""
    os._exit(0)
