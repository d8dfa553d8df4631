import gc
import pickle
import random
import time
import weakref

import pytest

from tests.polling import eventually
from tests.rpc.workers import delay_requests, leftovers, on_workers
from zmqdist import rpc

alive = weakref.WeakSet()
shelf = []


class Counter:
    def __init__(self, count=0, pause=0):
        time.sleep(pause)
        self.count = count
        alive.add(self)

    def add(self, more):
        self.count += more
        return self.count


def how_many_alive():
    gc.collect()
    return len(alive)


def test_remote_returns_at_once_and_the_object_stays_with_its_owner():
    def check():
        rref = rpc.remote(1, Counter, (5, 0.5))
        assert not rref.confirmed_by_owner()
        assert (rref.owner().id, rref.owner_name(), rref.is_owner()) == (1, "worker1", False)
        assert rref.rpc_sync().add(1) == 6
        assert rref.rpc_async().add(more=2).wait() == 8
        assert rref.remote().add(3).to_here() == 11 == rref.to_here().count
        assert rpc.rpc_sync(1, lambda r: (r.is_owner(), r.local_value().count), (rref,)) == (
            True,
            11,
        )
        eventually(rref.confirmed_by_owner)
        with pytest.raises(RuntimeError, match="to_here"):
            rref.local_value()
        with pytest.raises(AttributeError, match="subtract"):
            rref.rpc_sync().subtract(1)
        with pytest.raises(TypeError, match="RPC"):
            pickle.dumps(rref)

        value = [1]
        own = rpc.RRef(value)
        assert own.is_owner() and own.local_value() is value and own.to_here() is value
        assert rpc.rpc_sync(1, lambda r: r, (own,)).local_value() is value
        assert rpc.remote(0, Counter, (3,)).local_value().count == 3

    on_workers(2, check)


def test_the_object_lasts_until_the_last_reference_goes_even_from_a_cycle():
    def check():
        cycle = [rpc.remote(1, Counter)]
        cycle.append(cycle)
        rpc.rpc_sync(2, shelve, (cycle[0],))
        del cycle
        gc.collect()
        time.sleep(0.3)
        assert rpc.rpc_sync(1, how_many_alive) == 1
        assert rpc.rpc_sync(2, unshelve).rpc_sync().add(2) == 2
        eventually(lambda: rpc.rpc_sync(1, how_many_alive) == 0)
        assert not leftovers([0, 1, 2])

    on_workers(3, check)


def shelve(rref):
    shelf.append(rref)


def shelved():
    return shelf


def unshelve():
    return shelf.pop()


def wander(rref, route):
    """Pass the only reference along, without waiting, and use it at the end."""
    if route:
        rpc.rpc_async(route[0], wander, (rref, route[1:]))
    else:
        rpc.rpc_sync(0, shelve, (rref.to_here(timeout=20).count,))


def fetch_through(route, count):
    """A reference that comes back in replies, made by the last worker of the route."""
    if len(route) == 1:
        return rpc.remote(route[0], Counter, (count,))
    return rpc.rpc_async(route[0], fetch_through, (route[1:], count)).wait()


@pytest.mark.parametrize("seed", range(3))
def test_references_survive_any_order_of_arrival_and_are_then_freed(seed):
    def check():
        shelved().clear()
        chance = random.Random(seed)
        for worker in range(4):
            rpc.rpc_sync(worker, delay_requests, (10 * seed + worker,))
        for count in range(60):
            route = chance.choices(range(4), k=chance.randint(1, 5))
            if count % 6:
                wander(rpc.remote(chance.randrange(4), Counter, (count,)), route)
            else:
                wander(fetch_through(route, count), route)
        eventually(lambda: len(shelved()) == 60)
        assert sorted(shelved()) == list(range(60))
        assert not leftovers(range(4))
        assert [rpc.rpc_sync(worker, how_many_alive) for worker in range(4)] == [0] * 4

    on_workers(4, check, threads=2)
