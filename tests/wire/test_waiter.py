"""When a waiter stays awake and when it sleeps, on a clock that the test controls."""

import pytest

from zmqdist.wire import waiter

EVENTS = [(3, 1)]


class Machine:
    """A clock, a scheduler, and a descriptor that becomes ready at a given time."""

    def __init__(self):
        self.now, self.yield_seconds = 1000.0, 0.00001
        self.waiter = waiter.Waiter(self.poll)

    def monotonic(self):
        return self.now

    def sched_yield(self):
        self.now += self.yield_seconds
        self.seconds_awake += self.yield_seconds

    def poll(self, seconds):
        self.now = max(self.now, min(self.now + seconds, self.ready_at))
        return EVENTS if self.now >= self.ready_at else []

    def awake_for(self, delay, timeout=1):
        """How long the waiter stays awake for an event that comes after `delay`."""
        self.ready_at, self.seconds_awake = self.now + delay, 0
        assert self.waiter.wait(timeout) == (EVENTS if delay < timeout else [])
        return self.seconds_awake


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    for module in ("os", "clock"):
        monkeypatch.setattr(waiter, module, machine)
    return machine


def test_it_stays_awake_only_after_a_short_wait_and_only_briefly(machine):
    assert machine.awake_for(0.0001) == 0
    assert machine.awake_for(0.0001) == pytest.approx(0.0001, abs=0.00002)
    assert 0 < machine.awake_for(0.5) < 0.0011
    assert machine.awake_for(0.5) == 0


def test_an_idle_waiter_never_stays_awake(machine):
    assert [machine.awake_for(9, timeout) for timeout in (0.0001, 0.0001, 0, 0.02)] == [0] * 4


def test_beside_a_busy_process_it_sleeps_until_that_has_ended(machine):
    machine.yield_seconds = 0.003
    waits = [machine.awake_for(0.0001) for _ in range(30_000)]
    assert 0 < sum(waits) < 0.02 * (machine.now - 1000)
    machine.yield_seconds = 0.00001
    assert all([machine.awake_for(0.0001) for _ in range(6000)][-100:])
