"""The machine's NUMA nodes and cores, and which of its CPUs each rank should run on."""

from __future__ import annotations

import functools
import os
from collections.abc import Collection
from pathlib import Path

from zmqdist.base.units import variable

Core = tuple[int, ...]
"""Its CPUs, of which it has several with hyperthreading."""
Topology = list[list[Core]]
"""The cores of each node, as far as this process may use them."""

PIN_MODES = ("auto", "cores", "none")
_OWN_BINDING = ("GOMP_CPU_AFFINITY", "KMP_AFFINITY", "OMP_PLACES")
SYSTEM = Path("/sys/devices/system")


def current() -> Topology:
    """A process's affinity already lies within its control group's cpuset."""
    return read(SYSTEM, frozenset(os.sched_getaffinity(0)))


@functools.cache
def read(system: Path, usable: frozenset[int]) -> Topology:
    """CPUs that the kernel says nothing about count as single cores of one further node."""
    topology, left = [], set(usable)
    for node in [*_nodes(system), usable]:
        cores = []
        for cpu in sorted(node):
            if cpu in left:
                siblings = _cpus_in(system / f"cpu/cpu{cpu}/topology/thread_siblings_list")
                cores.append(core := tuple(sorted({cpu, *siblings} & left)))
                left.difference_update(core)
        topology.append(cores)
    return list(filter(None, topology))


def node_of(cpus: Collection[int]) -> int | None:
    """The index of the one node that has all these CPUs, if there is one."""
    return next((n for n, node in enumerate(_nodes(SYSTEM)) if node.issuperset(cpus)), None)


@functools.cache
def _nodes(system: Path) -> list[frozenset[int]]:
    folders = sorted(system.glob("node/node[0-9]*"), key=lambda folder: int(folder.name[4:]))
    return [frozenset(_cpus_in(folder / "cpulist")) for folder in folders]


def _cpus_in(file: Path) -> list[int]:
    """The file holds a list such as "0-3,8"."""
    try:
        spans = [span.split("-") for span in file.read_text().strip().split(",") if span]
    except OSError:
        return []
    return [cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)]


def format_cpus(cpus: Collection[int]) -> str:
    firsts = sorted(cpu for cpu in cpus if cpu - 1 not in cpus)
    lasts = sorted(cpu for cpu in cpus if cpu + 1 not in cpus)
    return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))


def pin_mode(given: str | None = None) -> str:
    """From the command line, else from the environment. A user's own OpenMP binding comes first."""
    default = "none" if any(map(variable, _OWN_BINDING)) else "auto"
    mode = (given or variable("ZMQDIST_PIN") or default).strip().lower()
    if mode not in PIN_MODES:
        what = "--pin" if given else "ZMQDIST_PIN"
        raise ValueError(f"{what} must be auto, cores or none, not {mode!r}")
    return mode


def place(topology: Topology, ranks: int, mode: str) -> list[list[int] | None]:
    """The CPUs of each rank, or None to leave it unbound. Neighbouring ranks share a node."""
    cores = [core for node in topology for core in node]
    counts = [ranks * len(node) / len(cores) for node in topology]
    divides = len(topology) > 1 and all(count.is_integer() for count in counts)
    if mode == "none" or (mode == "auto" and not divides):
        return [None] * ranks
    teams = zip(topology, map(int, counts), strict=True) if divides else [(cores, ranks)]
    return [
        sorted(_share(node, index, count) if mode == "cores" else sum(node, ()))
        for node, count in teams
        for index in range(count)
    ]


def _share(cores: list[Core], index: int, ranks: int) -> Core:
    """Whole cores while there are enough, and then single hyperthreads."""
    units = cores if ranks <= len(cores) else [(cpu,) for core in cores for cpu in core]
    first = index * len(units) // ranks
    return sum(units[first : max(first + 1, (index + 1) * len(units) // ranks)], ())
