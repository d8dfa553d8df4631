"""zmqdist's own functions, on torch's groups and under `torch.compile`."""

import numpy as np
import pytest

import zmqdist
from tests.jobs import RANK_POOL, needs

pytestmark = needs("torch")


def on_torchs_groups():
    import torch
    import torch.distributed as dist

    if zmqdist.is_initialized():
        zmqdist.destroy_process_group()
    dist.init_process_group("zmqdist")
    rank, alone = dist.get_rank(), dist.new_subgroups(1)[0]
    assert (zmqdist.get_rank(), zmqdist.get_world_size(alone)) == (rank, 1)
    work = dist.all_reduce(first := torch.ones(2), async_op=True)
    zmqdist.all_reduce(second := torch.full((2,), 3.0))
    zmqdist.all_reduce(third := np.full(2, rank), group=alone)
    work.wait()
    assert (first.tolist(), second.tolist(), third.tolist()) == ([2, 2], [6, 6], [rank, rank])
    assert zmqdist.all_gather_values(rank, dist.group.WORLD) == [0, 1]
    dist.all_reduce(x := torch.ones(1), dist.ReduceOp.PREMUL_SUM(rank + 0.5))
    dist.reduce_scatter_single(x, x.repeat(2), dist.ReduceOp.PREMUL_SUM(torch.tensor([2.0])))
    assert x == 8
    with pytest.raises(ValueError, match="that group is torch's"):
        zmqdist.destroy_process_group(alone)
    with pytest.raises(TypeError, match="one of torch's whose backend is zmqdist"):
        zmqdist.barrier(dist.new_group(backend="gloo"))
    dist.destroy_process_group()
    with pytest.raises(ValueError, match="init_process_group"):
        zmqdist.barrier()


def test_torchs_groups_serve_our_calls(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    RANK_POOL.run(2, on_torchs_groups)


def compiled_with(backend):
    import torch
    import torch.distributed as dist

    dist.init_process_group("zmqdist")
    rank, group = dist.get_rank(), dist.new_group()

    def layer(x, weight):
        y = x @ weight
        zmqdist.all_reduce(y)
        zmqdist.all_reduce(unused := x + 1, zmqdist.ReduceOp.MAX, group=group)
        zmqdist.all_reduce(y[0], zmqdist.ReduceOp.PREMUL_SUM(0.25), async_op=True).wait()
        zmqdist.all_gather(rows := [torch.empty_like(x), torch.empty_like(x)], x * 2)
        zmqdist.all_gather_single(whole := x.new_empty(4, 3), y.relu(), group)
        zmqdist.all_to_all_single(unused, rows[rank].sin(), [1, 1], [1, 1])
        zmqdist.broadcast(x, src=1)
        zmqdist.barrier()
        zmqdist.sendrecv(y, 1 - rank, inbox := torch.empty_like(y), 1 - rank)
        return y, rows[0] + rows[1], whole * zmqdist.get_world_size(), inbox + zmqdist.get_rank()

    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    torch.manual_seed(rank)
    for _ in range(2):
        x, weight = torch.randn(2, 3), torch.randn(3, 3)
        ours, eager = x.clone(), x.clone()
        torch.testing.assert_close((compiled(ours, weight), ours), (layer(eager, weight), eager))
    with pytest.raises(zmqdist.MismatchError):
        torch.compile(lambda x: zmqdist.all_reduce(x + 1), backend=backend)(torch.ones(rank + 2))

    def with_a_break(x):
        work = zmqdist.irecv(inbox := torch.empty_like(x), 1 - rank)
        zmqdist.send(x + 1, 1 - rank)
        work.wait()
        return inbox * 2

    assert torch.compile(with_a_break, backend=backend)(torch.ones(1)) == 4
    dist.destroy_process_group()


@pytest.mark.timeout(600)
@pytest.mark.filterwarnings("ignore:`torch.jit.script_method`")  # as Inductor is imported
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_whole_graph_is_compiled_and_keeps_every_call(backend):
    zmqdist.spawn(lambda _: compiled_with(backend), nprocs=2)
