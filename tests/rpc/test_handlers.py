"""Whatever a handler does, its caller gets one reply."""

import os
import shutil

import pytest

import zmqdist as dist
from tests.failures.sandbox import sandbox
from tests.polling import eventually
from tests.rpc.workers import current_agent, on_workers
from zmqdist import rpc
from zmqdist.host import folder
from zmqdist.rpc.core.thread_pool import MOST_NESTED


def fail(kind):
    raise kind("from a method of its own")


class NoAttributes(Exception):
    def __getattr__(self, name):
        fail(KeyError)


class NoText(Exception):
    def __str__(self):
        fail(SystemExit)


class NoPickle(Exception):
    def __reduce__(self):
        fail(KeyboardInterrupt)


class NoUnpickle(Exception):
    def __reduce__(self):
        return fail, (SystemExit,)


class BrokenFuture:
    def add_done_callback(self, callback):
        fail(NoAttributes)


def throw(kind):
    raise kind


@rpc.functions.async_execution
def answer_later():
    return BrokenFuture()


def test_an_exception_or_a_result_whose_methods_raise_is_still_answered():
    def check():
        calls = [(throw, kind) for kind in (NoAttributes, NoText, NoPickle, NoUnpickle)]
        for function, *args in [*calls, (NoPickle,), (answer_later,)]:
            for call in (
                rpc.rpc_sync,
                lambda *arguments: rpc.rpc_async(*arguments).wait(),
                lambda *arguments: rpc.remote(*arguments).to_here(),
            ):
                try:
                    call(1, function, args, None, 20)
                except Exception as error:
                    assert isinstance(error, NoAttributes | NoPickle | NoUnpickle | RuntimeError)
                    assert not isinstance(error, dist.DistError)
                else:
                    raise AssertionError(f"{function} and {args} raised nothing")

    on_workers(2, check)


def descend(levels):
    if not levels:
        return len(os.listdir("/proc/self/fd"))
    return rpc.rpc_sync(1 - rpc.get_worker_info().id, descend, (levels - 1,))


def test_deep_nesting_takes_few_descriptors_and_is_refused_past_the_limit():
    def check():
        assert descend(2 * MOST_NESTED) < descend(0) + 40
        with pytest.raises(RecursionError, match=f"more than {MOST_NESTED} deep") as caught:
            descend(10**6)
        assert len(str(caught.value)) < 30_000

    on_workers(2, check)


def test_a_removed_socket_folder_is_named_as_the_cause(tmp_path, monkeypatch):
    def worker(rank):
        rpc.init_rpc(f"worker{rank}")
        agent = current_agent()
        if rank == 0:
            eventually(lambda: (tmp_path / "ready").exists())
            shutil.rmtree(folder.path())
            eventually(lambda: agent.workers.peers[1].gone)
            with pytest.raises(dist.PeerFailedError, match="has been removed while in use"):
                rpc.rpc_sync(1, abs, (1,))
            (tmp_path / "done").touch()
        else:
            (tmp_path / "ready").touch()
            eventually(lambda: (tmp_path / "done").exists())
        rpc.shutdown(graceful=False)

    with sandbox(tmp_path, monkeypatch):
        dist.spawn(worker, nprocs=2)
