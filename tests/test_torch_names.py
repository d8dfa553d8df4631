"""Every public name of torch.distributed is here, or is listed as missing in the manual."""

import inspect
import re
from pathlib import Path

import pytest

import zmqdist as dist
from zmqdist.elastic.utils.store import get_all

torch_dist = pytest.importorskip("torch.distributed")
NOT_TORCHS_OWN = {"log", "timedelta"}  # its module happens to import these


def test_the_manual_lists_exactly_the_names_that_are_missing():
    manual = (Path(__file__).parents[1] / "docs/migrating.md").read_text()
    listed = set(re.findall(r"`(\w+)`", manual.partition("### Not here")[2].partition("\n\n#")[0]))
    theirs = {
        name
        for name, value in vars(torch_dist).items()
        if not name.startswith("_") and not issubclass(type(value), type(inspect))
    }
    assert theirs - set(dir(dist)) - NOT_TORCHS_OWN - listed == set()
    assert listed & set(dir(dist)) == set()


def test_questions_about_backends_and_launchers_get_torchs_answers(monkeypatch):
    for name in ("GLOO", "NCCL", "MPI", "UCC", "XCCL", "UNDEFINED"):
        assert (
            getattr(dist.Backend, name) == getattr(torch_dist.Backend, name) == dist.Backend(name)
        )
    for name in ("gloo", "nccl", "mpi", "ucc", "xccl"):
        available = getattr(dist, f"is_{name}_available")()
        assert available == dist.is_backend_available(name.upper()) == (name == "gloo")
    for library in (dist, torch_dist):
        assert not library.is_torchelastic_launched() and library.get_node_local_rank(4) == 4
        with pytest.raises(RuntimeError, match="LOCAL_RANK"):
            library.get_node_local_rank()
    monkeypatch.setenv("LOCAL_RANK", "2")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "x")
    for library in (dist, torch_dist):
        assert library.is_torchelastic_launched() and library.get_node_local_rank(4) == 2


def test_torchs_further_arguments_are_accepted():
    import torch

    with pytest.raises(ValueError, match="CPU only"):
        dist.init_process_group(device_id=torch.device("cuda", 0))
    dist.init_process_group(dist.Backend.GLOO, device_id=torch.device("cpu"))
    assert dist.get_backend() == dist.Backend.GLOO
    dist.destroy_process_group()
    dist.spawn(abs, nprocs=1, daemon=True, start_method="fork")
    with pytest.raises(ValueError, match="start_method"):
        dist.spawn(abs, start_method="thread")
    store = dist.PrefixStore("p", inner := dist.HashStore())
    store.set("k0", "v")
    assert store.underlying_store is inner and get_all(store, 0, "k", world_size=1) == [b"v"]
