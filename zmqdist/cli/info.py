"""`zmqdist info`: what a job would find on this machine, with advice where something is short."""

import itertools
import operator
import platform
import resource
from importlib import metadata

import shm
from zmqdist import __version__
from zmqdist.base.units import MIB, format_bytes
from zmqdist.errors import DistError
from zmqdist.host import folder, topology
from zmqdist.host.machine import core_count
from zmqdist.host.variables import misspellings
from zmqdist.launcher.environment import environment_for
from zmqdist.launcher.functions import launch
from zmqdist.process_group.options import Options
from zmqdist.transports import tuning
from zmqdist.transports.shm import least_bytes

_ENOUGH_MEMORY = 256 * MIB


def show(ranks: int, pin: str | None) -> None:
    cores, free = core_count(), shm.free_bytes()
    sizes = tuning.sizes_for(ranks, Options().threshold, tuning.budget_for(ranks, 0, free))
    if free < least_bytes(ranks, sizes):
        sizes = tuning.sizes_without_shared_memory(ranks)
    nodes, threads = topology.current(), environment_for(ranks)["OMP_NUM_THREADS"]
    placement = topology.place(nodes, ranks, topology.pin_mode(pin))
    rows = {
        "zmqdist": __version__,
        "Python": f"{platform.python_version()} on {platform.machine()}",
        **{name: _version(name) for name in ("numpy", "pyzmq", "torch")},
        "usable cores": cores,
        "NUMA nodes": ", ".join(f"{len(node)} whole cores" for node in nodes),
        "vector level": shm.vector_level(),
        "free shared memory": format_bytes(free),
        "sockets in": folder.path(),
    }
    for name, value in rows.items():
        print(f"{name:20}{value}")
    print(f"\nPlacement of {ranks} ranks, with OMP_NUM_THREADS={threads}:")
    for cpus, run in itertools.groupby(enumerate(placement), key=operator.itemgetter(1)):
        first, *others = (rank for rank, _ in run)
        who = f"ranks {first} to {others[-1]}" if others else f"rank {first}"
        print(f"  {who:18}{f'CPUs {topology.format_cpus(cpus)}' if cpus else 'not bound'}")
    print(f"\nTransports for {ranks} ranks, by the size of a piece:")
    for transport, span in _spans(sizes):
        print(f"  {transport:18}{span}")
    for advice in _advice(ranks, cores, free):
        print(f"\nAdvice: {advice}")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _spans(sizes: tuning.Sizes) -> list[tuple[str, str]]:
    if sizes.zmq_below == tuning.ALWAYS:
        return [("zmq", "every size"), ("mailbox", "never"), ("segment", "never")]
    below, mailbox = format_bytes(sizes.zmq_below), format_bytes(sizes.mailbox)
    used = sizes.zmq_below <= sizes.mailbox
    start = f"above {mailbox}" if used else f"from {below}"
    return [
        ("zmq", f"below {below}" if sizes.zmq_below else "only without shared memory"),
        ("mailbox", f"from {below} to {mailbox}" if used else "never"),
        ("segment", f"{start}, in chunks of {format_bytes(sizes.slot)}"),
        ("direct", f"from {format_bytes(sizes.direct_from)}, on arrays from dist.empty"),
        ("cma", _cma_span(sizes)),
    ]


def _cma_span(sizes: tuning.Sizes) -> str:
    """Only trying tells whether the kernel lets one rank read another."""
    if sizes.zmq_below > sizes.kernel_from:
        return "never below the threshold"
    try:
        allowed = launch(_try_cma, 2, timeout=30)[0]
    except DistError:
        return "not known, since a job cannot run here"
    if not allowed:
        return "never, since the kernel forbids process_vm_readv between ranks"
    calls = "scatter, all_to_all of 3 or more ranks, and isend beside a pending receive"
    return f"from {format_bytes(sizes.kernel_from)}, for {calls}"


def _try_cma() -> bool:
    from zmqdist.api.groups import require_member

    return require_member(None).engine.reads_through_kernel


def _advice(ranks: int, cores: int, free: int) -> list[str]:
    advice = misspellings()
    if free < _ENOUGH_MEMORY:
        advice.append(
            "/dev/shm is small. Collectives work at any size, but share() needs room for its "
            "array and large RPC arguments are slower. In Docker, raise --shm-size."
        )
    if ranks > cores:
        advice.append(f"{ranks} ranks on {cores} cores take turns, so small calls are slower.")
    if resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 256 + 3 * ranks:
        advice.append(
            "the limit on open files is low for this many ranks; raise it with ulimit -n."
        )
    try:
        folder.create_inside(folder.remove_if_empty)
    except DistError as error:
        advice.append(str(error))
    return advice
