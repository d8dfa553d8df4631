import random
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.autograd import WORKERS
from tests.forking import held_by_another_thread, in_a_child
from tests.rpc.workers import current_agent, leftovers, on_mortal_workers, on_workers, vanish
from zmqdist import PeerFailedError, rpc

torch = pytest.importorskip("torch")

from zmqdist import autograd  # noqa: E402
from zmqdist.autograd import leaves  # noqa: E402
from zmqdist.optim import DistributedOptimizer  # noqa: E402


def weight(seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(3, 3, dtype=torch.float64, generator=generator).requires_grad_()


def fetched(value):
    return value.to_here() if isinstance(value, rpc.RRef) else value


OPERATIONS = {
    "add": lambda a, b: a + b,
    "product": lambda a, b: torch.tanh(a @ b),
    "first": lambda a, b: a,
    "in place": lambda a, b: (a * b).relu_(),
    "cut": lambda a, b: a.detach() * b.T,
}


def apply(operation, a, b):
    return OPERATIONS[operation](fetched(a), fetched(b))


def apply_through(worker, *arguments):
    return rpc.rpc_sync(worker, apply, arguments)


@rpc.functions.async_execution
def apply_later(worker, *arguments):
    future = rpc.rpc_async(worker, apply, arguments)
    return future.then(lambda done: rpc.rpc_sync(worker, torch.clone, (done.value(),)))


def gradient_of(rref, context_id):
    try:
        return autograd.get_gradients(context_id).get(rref.local_value())
    except RuntimeError:  # no call of the context came here
        return None


def check_random_graph(seed):
    chance = random.Random(seed)
    local = [weight(n) for n in range(4)]
    leaves = [rpc.remote(n % 3, weight, (n,)) for n in range(4)]
    expected, spread = list(local), list(leaves)
    with autograd.context() as context_id:
        for _ in range(chance.randint(1, 14)):
            operation, worker = chance.choice(list(OPERATIONS)), chance.randrange(3)
            i, j = (chance.randrange(len(spread)) for _ in range(2))
            arguments, other = (operation, spread[i], spread[j]), chance.randrange(3)
            ways = [
                lambda w, o, a: rpc.rpc_sync(w, apply, a),
                lambda w, o, a: rpc.rpc_async(w, apply, a).wait(),
                lambda w, o, a: rpc.remote(w, apply, a),
                lambda w, o, a: rpc.rpc_sync(w, apply_through, (o, *a)),
                lambda w, o, a: rpc.rpc_sync(w, apply_later, (o, *a)),
                lambda w, o, a: apply(*a),
            ]
            spread.append(chance.choice(ways)(worker, other, arguments))
            expected.append(apply(operation, expected[i], expected[j]))
        roots = [len(spread) - 1, chance.randrange(len(spread))]
        autograd.backward(context_id, [fetched(spread[n]).square().sum() for n in roots])
        torch.autograd.backward([expected[n].square().sum() for n in roots])
        for rref, leaf in zip(leaves, local, strict=True):
            found = rpc.rpc_sync(rref.owner(), gradient_of, (rref, context_id))
            torch.testing.assert_close(found, leaf.grad, msg=f"seed {seed}: {found} {leaf.grad}")
            assert rpc.rpc_sync(rref.owner(), lambda r: r.local_value().grad, (rref,)) is None


def test_random_graphs_cut_across_three_workers_match_local_autograd():
    def check():
        for seed in range(60):
            check_random_graph(seed)
        assert not leftovers(range(3))

    on_workers(WORKERS, check)


def test_contexts_paths_and_mistakes():
    def concurrent_contexts_do_not_mix():
        shared, together = weight(0), threading.Barrier(4)

        def gradient(factor):
            with autograd.context() as context_id:
                loss = rpc.rpc_sync(1, torch.mul, (shared, factor)).sum()
                together.wait()
                autograd.backward(context_id, [loss], retain_graph=True)
                autograd.backward(context_id, [loss])
                together.wait()
                return autograd.get_gradients(context_id)[shared]

        with ThreadPoolExecutor(4) as pool:
            for factor, found in enumerate(pool.map(gradient, range(4))):
                torch.testing.assert_close(found, torch.full_like(shared, 2 * factor))

    def paths_that_meet_are_passed_once():
        leaf = weight(1)
        with autograd.context() as context_id:
            value = leaf
            for _ in range(40):  # 2**40 paths
                value = value + rpc.rpc_sync(1, torch.relu_, (value.abs(),)) * 0 + value
            autograd.backward(context_id, [value.sum()])
            assert autograd.get_gradients(context_id)[leaf].eq(2.0**40).all()

    def mistakes_are_named():
        leaf = weight(2)
        with autograd.context() as context_id:
            stale = rpc.rpc_sync(1, torch.neg, (leaf,))
            rpc.rpc_async(1, lambda x: threading.Event().wait(0.2) or x, (leaf,))  # outlasts it
            with pytest.raises(RuntimeError, match="scalar"):
                autograd.backward(context_id, [stale])
            with pytest.raises(RuntimeError, match="requires_grad"):
                autograd.backward(context_id, [torch.ones(())])
            with pytest.raises(RuntimeError, match="already"), autograd.context():
                pass
        with pytest.raises(RuntimeError, match="no autograd context"):
            autograd.get_gradients(context_id)
        with autograd.context() as context_id, pytest.raises(RuntimeError, match="another"):
            autograd.backward(context_id, [stale.sum()])

    def check():
        concurrent_contexts_do_not_mix()
        paths_that_meet_are_passed_once()
        mistakes_are_named()
        assert not leftovers([0, 1])

    on_workers(WORKERS, check)


def test_the_distributed_optimizer_takes_the_steps_of_a_local_one():
    def check():
        local = [weight(n) for n in range(4)]
        rrefs = [rpc.remote(owner, weight, (n,)) for n, owner in enumerate([0, 1, 1, 2])]
        expected = torch.optim.Adam(local, lr=0.1)
        optimizer = DistributedOptimizer(torch.optim.Adam, rrefs, lr=0.1)
        for _ in range(3):  # the last parameter is never used
            with autograd.context() as context_id:
                product = rpc.rpc_sync(1, apply, ("product", rrefs[0], rrefs[1]))
                autograd.backward(context_id, [(product * rrefs[2].to_here()).sum()])
                optimizer.step(context_id)
            expected.zero_grad()
            (apply("product", *local[:2]) * local[2]).sum().backward()
            expected.step()
        torch.testing.assert_close([rref.to_here() for rref in rrefs], local)
        with pytest.raises(ValueError, match="learning rate"):
            DistributedOptimizer(torch.optim.SGD, rrefs, lr=-1)

    on_workers(WORKERS, check)


def scale_inside(nested):
    return {"scaled": [(tensor * 3,) for tensor in nested["deep"][0]]}


def test_tensors_at_any_depth_arrive_private_by_loan_and_carry_gradients():
    def check():
        leaves = [torch.arange(float(n)).requires_grad_() for n in (5, 2**18)]
        with autograd.context() as context_id:
            answer = rpc.rpc_sync(1, scale_inside, ({"deep": [leaves]},))
            assert any(m.views for m in current_agent().workers.peers[1].borrower._mapped.values())
            autograd.backward(context_id, [each.square().sum() for (each,) in answer["scaled"]])
            for leaf in leaves:
                torch.testing.assert_close(autograd.get_gradients(context_id)[leaf], 18 * leaf)
        plain = torch.arange(2.0**18).reshape(512, 512)
        sent = [plain.T, plain.bfloat16(), plain[3:5], plain.long()]
        echoed = rpc.rpc_sync(1, lambda nested: nested, ({"deep": [sent]},))["deep"][0]
        torch.testing.assert_close(echoed, sent, rtol=0, atol=0)
        echoed[0].zero_()
        assert plain[1, 1] == 513
        del answer, echoed
        assert not leftovers([0, 1])

    on_workers(WORKERS, check)


def open_a_context_and_vanish():
    with autograd.context():
        rpc.rpc_sync(3, torch.neg, (weight(0),))
        vanish()


@pytest.mark.slow
def test_a_context_is_freed_beyond_a_worker_that_dies_and_when_its_creator_dies():
    def check():
        with autograd.context():
            rpc.rpc_sync(1, apply_through, (3, "add", weight(0), weight(1)))
            with pytest.raises(PeerFailedError):
                rpc.rpc_sync(1, vanish)
        assert not leftovers([0, 3])
        with pytest.raises(PeerFailedError):
            rpc.rpc_sync(2, open_a_context_and_vanish)
        assert not leftovers([0, 3])

    on_mortal_workers(4, check)


def test_a_child_does_not_wait_for_a_leaf_that_a_thread_of_its_parent_has():
    leaf = torch.ones(1, requires_grad=True)

    def child():
        with leaves.grads_replaced([leaf], {}):
            pass

    with (
        held_by_another_thread(leaves.grads_replaced([leaf], {})),
        held_by_another_thread(leaves._released),
    ):
        in_a_child(child)


def test_a_trace_never_leaves_out_a_call_that_takes_a_tensor():
    def check():
        with warnings.catch_warnings(), pytest.raises(RuntimeError, match="cannot record an RPC"):
            warnings.simplefilter("ignore")  # torch means to retire this tracer
            torch.jit.trace(lambda x: x + rpc.rpc_sync(0, torch.neg, (x,)), torch.ones(2))

    on_workers(WORKERS, check)
