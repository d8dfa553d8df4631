"""With ZMQDIST_REPLACE_GLOO, a program that asks for gloo gets our backend, and cannot tell."""

import json
import os
import subprocess
import sys
import time
from datetime import timedelta

import pytest

import zmqdist
from tests.torch_backend.test_operations import collectives, messages_and_objects, same, values
from zmqdist.host.variables import replace_gloo_variable

torch = pytest.importorskip("torch")
dist = torch.distributed
c10d = dist.distributed_c10d


def is_ours(group):
    return repr(group).startswith("<zmqdist backend")


def gloo_program(rank, folder, replaced):
    """Saves what torch reports about each group, and what each computes."""
    os.environ["ZMQDIST_HOST_ID"] = "aab"[rank]
    results = []
    for number, backend in enumerate(("gloo", None, "cpu:gloo")):
        store = f"file://{folder}/store-{replaced}-{number}"
        dist.init_process_group(backend, store, timedelta(seconds=30), 3, rank)
        within_a_host = dist.new_group([0, 1])
        named = dist.new_group(backend="GLOO")
        for group in (dist.group.WORLD, named, *[within_a_host] * (rank < 2)):
            assert is_ours(group) == replaced
            results += [dist.get_backend(group), dist.get_backend_config(group)]
            dist.all_reduce(total := values(rank, 3), group=group)
            results.append(total)
            if dist.get_backend(group) == "gloo":
                dist.monitored_barrier(group)
                results.append(group.name())
        if backend == "gloo":
            results += collectives(named, True) + messages_and_objects(named)
            torch.manual_seed(0)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
            model(values(rank, 3)).backward()
            results.append(model.module.weight.grad)
        dist.barrier()
        dist.destroy_process_group()
    torch.save([str(x) if isinstance(x, str) else x for x in results], folder / f"{replaced}{rank}")


def only_with_the_switch(rank):
    dist.init_process_group("cpu:gloo", timeout=timedelta(seconds=30))
    assert dist.group.WORLD.name() == "gloo"
    assert dist.new_group(backend="zmqdist").name() == "zmqdist"
    late, across = dist.new_group([0, 1], backend="gloo"), dist.new_group([0, 2])
    if rank == 0:
        with pytest.raises(dist.DistError, match="^Rank 1 failed to pass .* after 0.2 s"):
            dist.monitored_barrier(late, timedelta(seconds=0.2))
        across.set_timeout(timedelta(seconds=0.2))
        start = time.monotonic()
        with pytest.raises(dist.DistError, match="between hosts.*(Timed out|timeout)"):
            dist.all_reduce(torch.ones(1), group=across)
        assert time.monotonic() - start < 15
    dist.barrier()

    def make_other(store, rank, size, timeout):
        return dist.ProcessGroupGloo(store, rank, size, timeout)

    dist.Backend.register_backend("other", make_other, devices=["cuda"])
    with pytest.warns(RuntimeWarning, match="leaves the group for 'cpu:gloo,cuda:other' on gloo"):
        assert not is_ours(dist.new_group(backend="cpu:gloo,cuda:other"))
    dist.barrier()
    dist.destroy_process_group()


def on_gloo_and_then_replaced(rank, folder):
    from zmqdist.torch_backend import register

    assert not hasattr(c10d._new_process_group_helper, "__wrapped__")
    gloo_program(rank, folder, replaced=False)
    os.environ["ZMQDIST_REPLACE_GLOO"] = " On "
    register()
    gloo_program(rank, folder, replaced=True)
    same(*(torch.load(folder / f"{replaced}{rank}") for replaced in (True, False)))
    only_with_the_switch(rank)


@pytest.mark.slow
def test_every_group_of_gloos_is_ours_on_two_hosts_and_reports_the_same(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    zmqdist.spawn(on_gloo_and_then_replaced, (tmp_path,), 3)


@pytest.mark.parametrize(
    ("text", "meaning"), [("1", True), ("TRUE", True), (" On ", True), ("0", False), (" ", False)]
)
def test_the_variable_takes_the_usual_spellings(monkeypatch, text, meaning):
    monkeypatch.setenv("ZMQDIST_REPLACE_GLOO", text)
    assert replace_gloo_variable() is meaning


@pytest.mark.parametrize("text", ["", "off"])
def test_without_the_switch_torch_is_not_patched(monkeypatch, text):
    from zmqdist.torch_backend import register

    monkeypatch.setenv("ZMQDIST_REPLACE_GLOO", text)
    before = dict(vars(c10d))
    register()
    assert [name for name, value in vars(c10d).items() if value is not before[name]] == []


def test_a_switch_that_cannot_work_fails_loudly(monkeypatch):
    from zmqdist.torch_backend import register

    monkeypatch.setenv("ZMQDIST_REPLACE_GLOO", "please")
    with pytest.raises(ValueError, match="ZMQDIST_REPLACE_GLOO must be 1 or 0, not 'please'"):
        register()
    monkeypatch.setenv("ZMQDIST_REPLACE_GLOO", "1")
    monkeypatch.setattr(c10d, "_new_process_group_helper", lambda size, rank, kind: None)
    with pytest.raises(zmqdist.DistBackendError, match="cannot work.* no argument named 'backend'"):
        register()
    monkeypatch.delattr(c10d, "_new_process_group_helper")
    with pytest.raises(zmqdist.DistBackendError, match="cannot work.* has no .*_group_helper"):
        register()


def test_importing_torch_is_enough_to_turn_the_switch_on():
    code = """
import json, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
print(json.dumps([dist.get_backend(), repr(dist.group.WORLD)]))
"""
    env = os.environ | {"ZMQDIST_REPLACE_GLOO": "true"}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, timeout=100)
    name, text = json.loads(done.stdout)
    assert name == "gloo" and text.startswith("<zmqdist backend")
