"""A barrier counts only the callers that are still waiting at it."""

import contextlib
import os

import pytest

import zmqdist as dist
from tests.polling import eventually
from zmqdist.store.connection import Connection
from zmqdist.store.protocol import Request


def is_held_up(store, size=2):
    try:
        store.barrier("gate", size, 0.01)
    except dist.DistStoreError as error:
        assert f"{size - 1} more at the barrier" in str(error)
        return True
    return False


def meet(stores, background):
    for caller in [background(store.barrier, "gate", len(stores)) for store in stores]:
        caller.result()


@contextlib.contextmanager
def interrupting(store, *operations):
    """Ctrl-C comes just before each of these requests."""
    execute = store._execute

    def interrupt(request):
        if request.op in operations:
            raise KeyboardInterrupt
        return execute(request)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(store, "_execute", interrupt)
        yield


def test_a_caller_that_has_timed_out_does_not_count(pair, background):
    assert is_held_up(pair[0]) and is_held_up(pair[0])
    assert background(is_held_up, pair[1]).result()
    meet(pair, background)
    assert is_held_up(pair[1])


def test_a_caller_that_was_interrupted_does_not_count(pair, background):
    with interrupting(pair[0], "pass"):
        pair[0].barrier("gate", 2)
    assert background(is_held_up, pair[1]).result()


def test_a_thread_that_could_not_say_that_it_left_counts_once(pair):
    with interrupting(pair[0], "pass", "leave"):
        pair[0].barrier("gate", 2)
    assert is_held_up(pair[0])


def test_a_caller_passes_if_the_barrier_opens_just_as_it_times_out(pair, background, monkeypatch):
    execute = pair[0]._execute

    def open_first(request):
        if request.op == "leave":
            background(pair[1].barrier, "gate", 2).result()
        return execute(request)

    monkeypatch.setattr(pair[0], "_execute", open_first)
    assert not is_held_up(pair[0])


def test_a_key_serves_one_number_of_callers_at_a_time(pair, background):
    meet(pair, background)
    assert is_held_up(pair[0], 3)
    with interrupting(pair[0], "pass", "leave"):
        pair[0].barrier("gate", 3)
    with pytest.raises(dist.DistStoreError, match="gate' is for 2 callers.*waiting for 3"):
        background(pair[1].barrier, "gate", 2).result()


@pytest.mark.parametrize("pair", ["tcp", "file", "prefix-torch"], indirect=True)
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_caller_that_has_died_does_not_count(pair, background):
    if not (pid := os.fork()):
        execute = pair[1]._execute
        pair[1]._execute = lambda request: os._exit(0) if request.op == "pass" else execute(request)
        try:
            pair[1].barrier("gate", 2)
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0
    assert is_held_up(pair[0])
    meet(pair, background)


def test_a_caller_on_another_host_counts_until_its_connection_closes(master, script):
    code = """
        from zmqdist.host import process
        process.pid_namespace = lambda: "elsewhere"
        dist.ZmqStore(endpoint).barrier("gate", 3)
    """
    caller, pending = script(code, endpoint=master.endpoint), master._server._pending
    (waiting,) = eventually(lambda: pending.waiting_for("gate"))
    with pytest.raises(dist.DistStoreError, match="1 more"):
        master.barrier("gate", 3, 0.01)
    caller.kill()
    eventually(waiting.origin.has_closed)
    assert is_held_up(master)


def test_a_client_that_gives_no_name_meets_those_that_do(master):
    with contextlib.closing(Connection(master.endpoint, 20)) as bare:
        for ticket in (2, 4):
            assert bare.execute(Request("arrive", ["gate"], [], 2, 20)) == ticket
            master.barrier("gate", 2)
            bare.execute(Request("pass", ["gate"], [], ticket, 20))
