"""Placement on made-up copies of real machines' /sys."""

import os

import pytest

import zmqdist as dist
from zmqdist.futures import ProcessPoolExecutor
from zmqdist.host import topology
from zmqdist.host.topology import format_cpus, place
from zmqdist.launcher import environment


def machine(folder, nodes, siblings):
    """`nodes` are the kernel's lists of CPUs, and `siblings` gives that of a CPU's core."""
    for number, cpus in enumerate(nodes):
        (node := folder / f"node/node{number}").mkdir(parents=True)
        (node / "cpulist").write_text(f"{cpus}\n")
        for cpu in topology._cpus_in(node / "cpulist"):
            (own := folder / f"cpu/cpu{cpu}/topology").mkdir(parents=True)
            (own / "thread_siblings_list").write_text(f"{siblings(cpu)}\n")
    return folder


@pytest.fixture
def xeon(tmp_path):
    """Two sockets of 16 cores. The second hyperthreads are numbered after all the first ones."""
    return machine(tmp_path, ["0-15,32-47", "16-31,48-63"], lambda n: f"{n % 32},{n % 32 + 32}")


def placed(system, usable, ranks, mode="auto"):
    cpus = place(topology.read(system, frozenset(usable)), ranks, mode)
    return [each and format_cpus(each) for each in cpus]


def test_neighbouring_ranks_share_a_socket(xeon):
    assert placed(xeon, range(64), 4) == ["0-15,32-47"] * 2 + ["16-31,48-63"] * 2
    assert placed(xeon, range(64), 3) == [None] * 3
    assert placed(xeon, range(64), 4, "none") == [None] * 4


def test_pinning_goes_by_whole_cores_before_hyperthreads(xeon):
    assert placed(xeon, range(64), 2, "cores") == ["0-15,32-47", "16-31,48-63"]
    assert placed(xeon, range(64), 32, "cores") == [f"{n},{n + 32}" for n in range(32)]
    assert placed(xeon, range(64), 3, "cores")[0] == "0-9,32-41"
    each_thread = placed(xeon, range(64), 64, "cores")
    assert each_thread[:3] == ["0", "32", "1"] and len(set(each_thread)) == 64


def test_threads_are_counted_in_whole_cores(xeon, monkeypatch):
    monkeypatch.setattr(topology, "SYSTEM", xeon)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr(environment, "core_count", lambda: 64)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert environment.environment_for(4)["OMP_NUM_THREADS"] == "8"
    assert [topology.node_of(cpus) for cpus in ([0, 33], [63], [15, 16])] == [0, 1, None]


def test_four_nodes_and_one_that_has_only_memory(tmp_path):
    nodes = ["0-7", "8-15", "", "16-23", "24-31"]
    system = machine(tmp_path, nodes, lambda n: f"{n - n % 2}-{n - n % 2 + 1}")
    assert placed(system, range(32), 8) == [cpus for cpus in nodes if cpus for _ in range(2)]
    assert placed(system, range(32), 6) == [None] * 6


def test_a_cpuset_that_cuts_across_nodes_is_shared_out_in_proportion(xeon):
    assert placed(xeon, range(12, 28), 4) == ["12-15", "16-27", "16-27", "16-27"]
    assert placed(xeon, range(12, 28), 2) == [None, None]
    assert placed(xeon, range(4), 2) == [None, None]


def test_a_kernel_that_says_nothing_gives_one_node(tmp_path):
    assert placed(tmp_path, range(4), 2, "cores") == ["0-1", "2-3"]


def test_a_users_own_binding_comes_first(monkeypatch):
    assert topology.pin_mode() == "auto"
    monkeypatch.setenv("OMP_PLACES", "{0:4}")
    assert topology.pin_mode() == "none"
    monkeypatch.setenv("ZMQDIST_PIN", " Cores ")
    assert (topology.pin_mode(), topology.pin_mode("none")) == ("cores", "none")
    with pytest.raises(ValueError, match="--pin must be auto, cores or none"):
        topology.pin_mode("sockets")


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_ranks_and_workers_are_bound_to_their_nodes(tmp_path, monkeypatch):
    first, second = sorted(os.sched_getaffinity(0))[:2]
    monkeypatch.setattr(topology, "current", lambda: [[(first,)], [(second,)]])
    assert dist.launch(os.sched_getaffinity, 4, [0]) == [{first}] * 2 + [{second}] * 2
    with ProcessPoolExecutor(2) as pool:
        assert pool.submit(os.sched_getaffinity, 0).result() == {first}
