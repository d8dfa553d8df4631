"""torch's checkpoints, pipelines, sharding and debugging tools end where one process does."""

import copy
from datetime import timedelta

import pytest

import zmqdist
from tests.torch_backend.test_training import Net, batch, close, train

torch = pytest.importorskip("torch")
dist, nn = torch.distributed, torch.nn

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
SIZE = 4


def hybrid_sharding_and_checkpoints(rank, folder):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))
    model, expected = fully_shard(Net(), mesh=mesh), train(whole := Net())
    close([each.full_tensor() for each in train(model, slice(rank, None, SIZE))], expected)

    checkpoint.async_save(model.state_dict(), checkpoint_id=folder).result()
    checkpoint.load((restored := Net()).state_dict(), checkpoint_id=folder)
    close(list(restored.parameters()), expected)

    fresh = fully_shard(Net(), mesh=mesh)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(fresh, whole.state_dict() if rank == 0 else {}, options=options)
    close([each.full_tensor() for each in fresh.parameters()], expected)


def pipeline(rank):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    torch.manual_seed(0)
    whole = nn.Sequential(*(nn.Linear(8, 8) for _ in range(SIZE)))
    stage = PipelineStage(own := copy.deepcopy(whole[rank]), rank, SIZE, torch.device("cpu"))
    schedule = Schedule1F1B(stage, SIZE, loss_fn=nn.functional.mse_loss)
    schedule.step(*[batch(0)] * (rank == 0), target=batch(1) if rank == SIZE - 1 else None)
    nn.functional.mse_loss(whole(batch(0)), batch(1)).backward()
    close(own.weight.grad, whole[rank].weight.grad)


def debugging_and_compiling(rank):
    import torch.distributed._functional_collectives as functional
    from torch.distributed.tensor.debug import CommDebugMode

    total = sum(batch(n) for n in range(SIZE))
    with CommDebugMode() as mode:
        dist.all_reduce(x := batch(rank))
        dist.broadcast(y := batch(rank), 1)
    close([x, y], [total, batch(1)])
    assert mode.get_comm_counts() == {torch.ops.c10d.allreduce_: 1, torch.ops.c10d.broadcast_: 1}

    pending = functional.all_reduce(batch(rank), "sum", dist.group.WORLD)  # a tensor subclass
    dist.all_reduce(pending)
    close(pending + 0, total * SIZE)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def doubled_sum(x):
        dist.all_reduce(x := x * 2)
        return x + 0

    close(doubled_sum(batch(rank)), 2 * total)


def tracing():
    from torch.fx.experimental.proxy_tensor import make_fx

    from tests.torch_backend.group_cases import IS_2_13, traced_functions_are_right_or_refused

    def with_make_fx(**options):
        must_work = ["functional"] if IS_2_13 else ["functional", "blocking"]
        return lambda function, x: make_fx(function, **options)(x), must_work

    def with_export(**options):
        def export(function, x):
            module = type("Traced", (nn.Module,), {"forward": lambda _, x: function(x)})()
            return torch.export.export(module, (x,), **options).module()

        return export, ["functional", "blocking"]

    def compiled(function, x):
        (function := torch.compile(function, backend="aot_eager"))(x)
        return function

    tracers = {
        "make_fx": with_make_fx(),
        "make_fx before dispatch": with_make_fx(pre_dispatch=True),
        "make_fx with fake tensors": with_make_fx(tracing_mode="fake"),
        "export": with_export(strict=False),
        "strict export": with_export(strict=True),
        "symbolic_trace": (lambda function, _: torch.fx.symbolic_trace(function), ["functional"]),
        "jit.script": (lambda function, _: torch.jit.script(function), []),
        "compile": (compiled, ["functional", "blocking", "asynchronous", "by_broadcasts"]),
    }
    traced_functions_are_right_or_refused(dist.group.WORLD, tracers)


def everything(rank, backend, folder):
    dist.init_process_group(backend, timeout=timedelta(minutes=2))
    assert repr(dist.group.WORLD).startswith("<zmqdist")
    hybrid_sharding_and_checkpoints(rank, folder)
    pipeline(rank)
    debugging_and_compiling(rank)
    tracing()
    dist.destroy_process_group()


@pytest.mark.parametrize("backend", ["zmqdist", "gloo"])
def test_by_name_and_with_the_switch(tmp_path, monkeypatch, backend):
    monkeypatch.setenv("ZMQDIST_REPLACE_GLOO", str(backend == "gloo"))
    zmqdist.spawn(everything, (backend, tmp_path), SIZE)
