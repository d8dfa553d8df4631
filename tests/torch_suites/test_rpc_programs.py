"""The same checks on torch's RPC and on ours: a program may not tell the two apart by them."""

import gc
import os
import pickle
import threading
import weakref

import pytest

import zmqdist as dist
from tests.polling import eventually
from tests.rpc.workers import leftovers

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.torch_suites

released = threading.Event()


class OddError(Exception):
    def __init__(self, code, *, place="here"):
        super().__init__(f"{code} {place}")
        self.code = code


class Failing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise OddError(7, place="in backward")


def fail_in_backward(x):
    return Failing.apply(x)


def wait_until_released():
    return released.wait(30)


def release():
    released.set()


@dist.rpc.functions.async_execution
def no_future_for_zmqdist():
    return 1


@torch.distributed.rpc.functions.async_execution
def no_future_for_torch():
    return 1


def torch_takes_the_futures(rpc, **_):
    futures = [rpc.rpc_async("worker1", pow, (n, 2)) for n in range(3)]
    futures += [futures[2].then(lambda done: done.value() + 1), torch.futures.Future()]
    collected = torch.futures.collect_all(futures)
    assert not collected.done()
    futures[-1].set_result("by hand")
    assert [each.wait() for each in collected.wait()] == [0, 1, 4, 5, "by hand"]
    assert torch.futures.wait_all(futures) == [0, 1, 4, 5, "by hand"]
    with pytest.raises(ValueError, match="invalid literal"):
        torch.futures.wait_all([futures[0], rpc.rpc_async("worker1", int, ("x",))])
    released.clear()
    slow = rpc.rpc_async("worker0", wait_until_released)
    with pytest.raises(RuntimeError, match="size"):
        mismatched = (torch.ones(2), torch.ones(3))
        torch.futures.wait_all([slow, rpc.rpc_async("worker1", torch.add, mismatched)])
    release()
    assert slow.wait()


def errors_are_runtime_errors(rpc, autograd, ours):
    def raises(our_class):
        return pytest.raises(RuntimeError, check=lambda e: not ours or isinstance(e, our_class))

    for worker in ("nobody", 2):
        with raises(ValueError):
            rpc.rpc_sync(worker, int)
    with raises(ValueError):
        rpc.get_worker_info("nobody")
    with raises(TypeError):
        rpc.rpc_sync("worker1", no_future_for_zmqdist if ours else no_future_for_torch)
    with raises(ZeroDivisionError):
        rpc.rpc_async("worker1", int).then(lambda done: 1 / done.value()).wait()
    with raises(TypeError):
        pickle.dumps(rpc.RRef(1))
    leaf = torch.ones(1, requires_grad=True)
    for make in (fail_in_backward, lambda x: rpc.rpc_sync("worker1", fail_in_backward, (x,))):
        with autograd.context() as context_id, raises(OddError) as caught:
            autograd.backward(context_id, [make(leaf).sum()])
        assert "7 in backward" in str(caught.value) and (not ours or caught.value.code == 7)


def bad_input_is_refused_at_the_call(rpc, **_):
    future = rpc.rpc_async("worker1", int)
    for attach in (future.then, future.add_done_callback):
        with pytest.raises(TypeError):
            attach(None)
    for owner in ("worker0", "worker1"):
        rref = rpc.remote(owner, str, ("abc",))
        assert rref.remote().upper().to_here() == "ABC"
        for proxy in (rref.rpc_sync(), rref.remote()):
            with pytest.raises(AttributeError, match="missing"):
                proxy.missing()
    with pytest.raises(RuntimeError, match="name"):
        rpc.WorkerInfo("no spaces", 0)


def an_rref_can_start_a_backward_pass(rpc, autograd, **_):
    leaf = torch.tensor([1.0, 2.0], requires_grad=True)
    rpc.RRef(leaf.square().sum()).backward()
    assert leaf.grad.tolist() == [2, 4]
    for owner in ("worker0", "worker1"):
        with autograd.context() as context_id:
            loss = rpc.remote(owner, torch.dot, (leaf, leaf * 2))
            loss.backward(context_id, retain_graph=True)
            loss.backward(dist_autograd_ctx_id=context_id)
            assert autograd.get_gradients(context_id)[leaf].tolist() == [8, 16]
            with pytest.raises(RuntimeError, match="tensor"):
                rpc.remote(owner, str).backward(context_id)
    for context_id in (-1, 12345):
        with pytest.raises(RuntimeError):
            loss.backward(context_id)


def the_names_exist(rpc, **_):
    assert rpc.is_available() and isinstance(rpc.RRef(1), rpc.PyRRef)
    assert rpc.get_rpc_timeout() == 40
    for seconds in (0, rpc.constants.DEFAULT_RPC_TIMEOUT_SEC):
        rpc._set_rpc_timeout(seconds)
        assert rpc.get_rpc_timeout() == seconds


def futures_that_torch_has_seen_are_freed(rpc):
    def fail():
        futures = [
            rpc.rpc_async("worker1", torch.ones, (1,)),
            rpc.rpc_async("worker1", int, ("x",)),
        ]
        for wait_all in (rpc.wait_all, torch.futures.wait_all):
            with pytest.raises(ValueError):
                wait_all(futures)
        return [weakref.ref(each) for each in (*futures, futures[0].value())]

    references = fail()
    eventually(lambda: gc.collect() >= 0 and not any(each() is not None for each in references))


def worker(folder):
    import torch.distributed.autograd

    rank = dist.get_rank()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TP_SOCKET_IFNAME="lo")
    gc.freeze()
    for library in (torch.distributed, dist):
        rpc, url, ours = library.rpc, f"file://{folder}/{library.__name__}", library is dist
        options = rpc.TensorPipeRpcBackendOptions(
            init_method=url, rpc_timeout=40, _transports=["uv"], _channels=["basic"]
        )
        rpc.init_rpc(f"worker{rank}", rpc.BackendType.TENSORPIPE, rank, 2, options)
        # A torch group meets at the same URL. tests/autograd/test_hooks.py has the other order.
        torch.distributed.init_process_group("gloo", url, rank=rank, world_size=2)
        if rank == 0:
            for check in (
                torch_takes_the_futures,
                errors_are_runtime_errors,
                bad_input_is_refused_at_the_call,
                an_rref_can_start_a_backward_pass,
                the_names_exist,
            ):
                check(rpc=rpc, autograd=library.autograd, ours=ours)
            if ours:
                futures_that_torch_has_seen_are_freed(rpc)
                assert not leftovers([0, 1])
        rpc.shutdown()
        torch.distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore:You are using a Backend")  # torch's own init_rpc says so
def test_a_program_for_torchs_rpc_behaves_the_same_on_ours(tmp_path):
    dist.launch(worker, 2, (tmp_path,), timeout=100)
