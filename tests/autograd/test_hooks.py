"""Hooks on leaves, DDP among them, against the same model in one process."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import zmqdist as dist
from tests.rpc.workers import leftovers
from zmqdist import rpc

torch = pytest.importorskip("torch")

from zmqdist import autograd  # noqa: E402
from zmqdist.optim import DistributedOptimizer  # noqa: E402

TRAINERS = (0, 1)
DDP_OPTIONS = [
    {},
    {"gradient_as_bucket_view": True},
    {"static_graph": True},
    {"find_unused_parameters": True},
]
replicas = {}


def hooks_run_once_on_the_whole_gradient():
    def record(call, backward):
        leaf, seen = torch.tensor([1.0, -2.0], requires_grad=True), []
        leaf.register_hook(lambda g: seen.append(("tensor", g.tolist())) or g.clamp(max=9))
        leaf.register_post_accumulate_grad_hook(lambda t: seen.append(("grad", t.grad.tolist())))
        accumulator = torch.autograd.graph.get_gradient_edge(leaf).node
        accumulator.register_prehook(lambda g: seen.append(("before", g[0].tolist())))
        accumulator.register_hook(lambda _, g: seen.append(("after", g[0].tolist())))
        loss = (call(torch.mul, (call(torch.mul, (leaf * 2, leaf)), 3)) + leaf).sum()
        for _ in range(2):
            backward(loss)
        return leaf, seen

    local, expected = record(lambda f, args: f(*args), lambda x: x.backward(retain_graph=True))
    with autograd.context() as context_id:
        leaf, seen = record(
            lambda f, args: rpc.rpc_sync(1, f, args), lambda x: autograd.backward(context_id, [x])
        )
        assert seen == expected and len(seen) == 8 and leaf.grad is None
        assert autograd.get_gradients(context_id)[leaf].equal(local.grad)
    leaf.sum().backward()
    assert seen[8] == ("tensor", [1, 1])


def contexts_that_share_a_leaf_take_turns_with_its_grad():
    leaf = torch.ones(2, requires_grad=True)
    leaf.grad = own = torch.full((2,), 7.0)
    leaf.register_post_accumulate_grad_hook(lambda _: time.sleep(0.02))

    def gradient(factor):
        with autograd.context() as context_id:
            autograd.backward(context_id, [rpc.rpc_sync(1, torch.mul, (leaf, factor)).sum()])
            return autograd.get_gradients(context_id)[leaf].tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(gradient, range(4))) == [[n, n] for n in range(4)]
    assert leaf.grad is own and own.tolist() == [7, 7]


class Doubled(torch.autograd.Function):
    forward = backward = staticmethod(lambda _, x: 2 * x)


def threads_can_use_a_leaf_that_has_been_sent():
    """`Function.apply` holds the GIL when it locks the leaf, and an operator does not."""
    leaf = torch.ones(2, requires_grad=True)

    def repeat(use):
        return [use(leaf).tolist() for _ in range(3000)][-1]

    with autograd.context(), ThreadPoolExecutor(2) as pool:
        rpc.rpc_sync(1, len, (leaf,))
        assert list(pool.map(repeat, [Doubled.apply, torch.neg])) == [[2, 2], [-1, -1]]


def a_view_made_without_grad_passes_no_gradient_on():
    leaf = torch.ones(2, requires_grad=True)
    with torch.no_grad():
        view = leaf[:]
    (expected,) = torch.autograd.grad((view * leaf).sum(), leaf)
    with autograd.context() as context_id:
        autograd.backward(context_id, [rpc.rpc_sync(1, torch.mul, (view, leaf)).sum()])
        assert autograd.get_gradients(context_id)[leaf].equal(expected)


def sparse_tensors_carry_gradients():
    leaf = torch.eye(3).to_sparse().requires_grad_()
    with autograd.context() as context_id:
        autograd.backward(context_id, [torch.sparse.sum(rpc.rpc_sync(1, torch.mul, (leaf, 3)))])
        assert autograd.get_gradients(context_id)[leaf].to_dense().equal(3 * torch.eye(3))


class Net(torch.nn.Module):
    def __init__(self, branches):
        super().__init__()
        torch.manual_seed(0)
        self.first = torch.nn.Linear(3, 3)
        self.last = torch.nn.ModuleList(torch.nn.Linear(3, 1) for _ in range(branches))

    def forward(self, x, trainer, call=lambda f, args: f(*args)):
        """`first` is reached twice, on both sides of the call."""
        hidden = self.first(call(torch.tanh, (self.first(x),)))
        return self.last[trainer % len(self.last)](hidden).square().sum()


def net_for(options):
    return Net(2 if "find_unused_parameters" in options else 1)


def batch(trainer, step):
    return torch.arange(6.0).reshape(2, 3).add(step).cos() * (trainer + 1)


def trained_in_one_process(options):
    net = net_for(options)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for step in range(4):
        optimizer.zero_grad()
        (sum(net(batch(each, step), each) for each in TRAINERS) / len(TRAINERS)).backward()
        optimizer.step()
    return net.state_dict()


def make_replica(options):
    replicas["ddp"] = ddp = torch.nn.parallel.DistributedDataParallel(net_for(options), **options)
    return [rpc.RRef(parameter) for parameter in ddp.parameters()]


def forward(step):
    me = rpc.get_worker_info().id
    return replicas["ddp"](batch(me, step), me, lambda f, args: rpc.rpc_sync(1 - me, f, args))


def train(parameters, loss_of):
    optimizer = DistributedOptimizer(torch.optim.SGD, parameters, lr=0.1)
    for step in range(4):
        with autograd.context() as context_id:
            autograd.backward(context_id, [loss_of(step)])
            optimizer.step(context_id)


def on_trainers(function, *args):
    return rpc.wait_all([rpc.rpc_async(each, function, args, timeout=30) for each in TRAINERS])


def assert_replicas_equal_one_process(options):
    for found in on_trainers(replicas_state):
        torch.testing.assert_close(found, trained_in_one_process(options), msg=str(options))


def replicas_state():
    assert all(parameter.grad is None for parameter in replicas["ddp"].parameters())
    return replicas["ddp"].module.state_dict()


def ddp_averages_when_each_trainer_has_its_own_context():
    for options in DDP_OPTIONS:
        on_trainers(lambda options: train(make_replica(options), forward), options)
        assert_replicas_equal_one_process(options)


def ddp_averages_when_one_context_spans_the_trainers():
    first, second = on_trainers(make_replica, {})
    train(first + second, lambda step: sum(on_trainers(forward, step)))
    assert_replicas_equal_one_process({})


def worker(url, checks):
    """The torch group and RPC meet at the same URL."""
    rank = dist.get_rank()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", url, rank=rank, world_size=2)
    rpc.init_rpc(f"worker{rank}", rpc_backend_options=rpc.RpcBackendOptions(init_method=url))
    for check in checks if rank == 0 else ():
        check()
        on_trainers(forget_replica)
        assert not leftovers(TRAINERS), check
    rpc.shutdown()
    torch.distributed.destroy_process_group()


def forget_replica():
    replicas.clear()


@pytest.mark.slow
def test_hooks_and_ddp_see_the_gradients_of_one_process(tmp_path):
    checks = [
        hooks_run_once_on_the_whole_gradient,
        contexts_that_share_a_leaf_take_turns_with_its_grad,
        threads_can_use_a_leaf_that_has_been_sent,
        a_view_made_without_grad_passes_no_gradient_on,
        sparse_tensors_carry_gradients,
        ddp_averages_when_each_trainer_has_its_own_context,
        ddp_averages_when_one_context_spans_the_trainers,
    ]
    dist.launch(worker, 2, (f"file://{tmp_path}/store", checks), timeout=100)
