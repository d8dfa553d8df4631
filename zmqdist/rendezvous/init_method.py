"""From an `init_method` or the environment to a store, a rank and a world size."""

import contextlib
import operator
import os
import re
import time
import zlib
from datetime import timedelta
from typing import Any, NamedTuple

from shm import MAX_RANKS
from zmqdist.base import clock
from zmqdist.base.units import as_ascii, to_whole, variable
from zmqdist.errors import DistNetworkError, DistTimeoutError
from zmqdist.host import folder
from zmqdist.host.machine import namespace_number
from zmqdist.rendezvous.environment import find_launcher
from zmqdist.store.base import Store
from zmqdist.store.client import ZmqStore
from zmqdist.store.foreign import adapt
from zmqdist.store.prefix import PrefixStore
from zmqdist.store.server import LINGER_SECONDS, State, running_at
from zmqdist.wire import endpoint as endpoints

_FORMS = "env://, tcp://HOST:PORT, ipc:///PATH or file:///PATH"
_ADVICE = "start the program with 'zmqdist run -n N', or set it on every rank"
_PROBE = 0.5  # how long whatever holds an address has to answer as a store
_PAUSE = 0.05
_MOST_RANKS = 2**16
# These show that a process is part of a job. MASTER_ADDR and MASTER_PORT are set in many shells.
_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "ZMQDIST_STORE")


class RendezvousParams(NamedTuple):
    """The store on which the ranks meet, this process's rank, and the number of ranks."""

    store: Store
    rank: int
    size: int
    hosted_by_rank_0: bool = False
    job: str = ""
    """Tells apart the jobs that a launcher's ranks start on its one store."""


def resolve_init_method(
    init_method: str | None, store: Any, rank: int, size: int, seconds: float, file_suffix: str = ""
) -> RendezvousParams:
    """A `rank` or `size` of -1 is taken from the URL, or else from the environment.

    `file_suffix` is added to the path in a file:// URL.
    """
    if store is not None and init_method is not None:
        raise ValueError("give either init_method or store, not both")
    scheme, address, query = _split(init_method or "env://")
    launcher = None if variable("RANK") or variable("WORLD_SIZE") else find_launcher()
    known = {"rank": str(launcher.rank), "world_size": str(launcher.size)} if launcher else {}
    is_bare = scheme == "env" and store is None and not (query or any(map(variable, _VARIABLES)))
    if is_bare and not launcher and rank in (-1, 0) and size in (-1, 1):  # plain `python script.py`
        known = {"rank": "0", "world_size": "1"}
    rank, size = _number(rank, "rank", known | query), _number(size, "world_size", known | query)
    check_rank(rank, size)
    folder.sweep()

    if store is not None:
        return RendezvousParams(adapt(store), rank, size)
    if scheme == "file":
        from urllib.parse import unquote_to_bytes

        from zmqdist.store.file import FileStore

        path = os.fsdecode(unquote_to_bytes(os.fsencode(address)))
        path = re.sub(r"(?i)^localhost/", "/", path) + file_suffix
        return RendezvousParams(FileStore._with_timeout(path, seconds), rank, size)
    if scheme == "env" and size == 1:  # the variables may be those of a job that started this one
        from zmqdist.store.hash import HashStore

        return RendezvousParams(HashStore(), rank, size)
    if scheme == "env" and (launchers := variable("ZMQDIST_STORE")):
        job = as_ascii(variable("MASTER_PORT") or "")
        return RendezvousParams(ZmqStore(launchers, timeout=seconds), rank, size, job=job)
    if scheme != "env":
        endpoint = endpoints.parse(f"{scheme}://{address}", listening=rank == 0)
    elif launcher and launcher.is_on_one_host:
        endpoint = _local_endpoint(f"{launcher.name} {launcher.job}", 0)
    elif launcher and not variable("MASTER_ADDR"):
        raise ValueError(
            f"{launcher.name} has started ranks on several hosts; "
            "set MASTER_ADDR and MASTER_PORT to an address of rank 0"
        )
    elif not spans_hosts():
        endpoint = _local_endpoint(*_master())
    elif variable("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return RendezvousParams(_torchruns_store(*_master(), seconds), rank, size)
    else:
        endpoint = endpoints.tcp(*_master(), listening=rank == 0)
    store = _host(endpoint, seconds) if rank == 0 else _connect(endpoint, seconds)
    return RendezvousParams(store, rank, size, hosted_by_rank_0=True)


def spans_hosts() -> bool:
    """Whether the environment says that some of the job's ranks are elsewhere."""
    here, everywhere = variable("LOCAL_WORLD_SIZE"), variable("WORLD_SIZE")
    if everywhere is None:
        return bool((launcher := find_launcher()) and not launcher.is_on_one_host)
    if here is None:
        return False
    return to_whole(here, "LOCAL_WORLD_SIZE") < to_whole(everywhere, "WORLD_SIZE")


def check_rank(rank: int, size: int) -> None:
    if size < 1:
        raise ValueError(f"the world size must be at least 1, not {size}")
    if size > _MOST_RANKS:
        raise ValueError(
            f"the world size is {size:,}, but a group has at most {MAX_RANKS} ranks on a host, "
            f"and a job {_MOST_RANKS:,} in all"
        )
    if not 0 <= rank < size:
        raise ValueError(f"rank {rank} is not in a world of {size}; ranks go from 0 to {size - 1}")


def _split(url: str) -> tuple[str, str, dict[str, str]]:
    if not isinstance(url, str):
        raise TypeError(f"init_method must be a str, not {type(url).__name__}")
    scheme, separator, rest = url.strip().partition("://")
    address, _, query = rest.partition("?")
    scheme = scheme.lower()
    if (
        not separator
        or scheme not in ("env", "tcp", "ipc", "file")
        or not (address or scheme == "env")
    ):
        raise ValueError(f"init_method must be {_FORMS}, not {url!r}")
    if not query:
        return scheme, address, {}
    from urllib.parse import parse_qsl

    options = {name.strip(): value for name, value in parse_qsl(query, keep_blank_values=True)}
    if unknown := options.keys() - {"rank", "world_size", "use_libuv"}:
        raise ValueError(f"{url!r} may set rank and world_size, but not {min(unknown)!r}")
    return scheme, address, options


def _number(given: int, name: str, query: dict[str, str]) -> int:
    try:
        if operator.index(given) != -1:
            return operator.index(given)
    except TypeError:
        raise TypeError(f"{name} must be an int, not {given!r}") from None
    if name in query:
        return to_whole(query[name], f"{name} in the URL")
    text = variable(name.upper())
    if text is None:
        raise ValueError(f"{name.upper()} is not set; pass {name}=, {_ADVICE}")
    return to_whole(text, name.upper())


def _required(name: str) -> str:
    value = variable(name)
    if value is None:
        raise ValueError(f"env:// needs {name}, which is not set; {_ADVICE}")
    return value


def _master() -> tuple[str, int]:
    host = _required("MASTER_ADDR").lower()
    port = to_whole(_required("MASTER_PORT"), "MASTER_PORT")
    if not 0 <= port <= 65535:
        raise ValueError(f"MASTER_PORT must lie between 0 and 65535, not {port}")
    return "127.0.0.1" if host == "localhost" else host, port


def _torchruns_store(host: str, port: int, seconds: float) -> Store:
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    store = TCPStore(host, port, timeout=timedelta(seconds=min(seconds, 1e8)))
    return PrefixStore(f"restart {variable('TORCHELASTIC_RESTART_COUNT')}", store)


def _local_endpoint(host: str, port: int) -> str:
    """On one host the address only names an ipc socket, since torchrun may be using the port."""
    network = namespace_number("net")
    return endpoints.private(f"env-{zlib.crc32(os.fsencode(f'{host} {network}')):08x}-{port}")


def _state(store: ZmqStore) -> State:
    return store._handle.connection.server_info.state


def _host(endpoint: str, seconds: float) -> Store:
    """On rank 0: serve the store, or reuse the server that an earlier group has left there."""
    deadline = clock.monotonic() + min(seconds, LINGER_SECONDS + 1)
    while True:
        ours = running_at(endpoint)
        if not ours:
            with contextlib.suppress(endpoints.AddressInUseError):
                return ZmqStore(endpoint, is_master=True, timeout=seconds)
        try:
            store = ZmqStore(endpoint, timeout=_PROBE)
        except DistNetworkError:
            if ours:
                continue  # it is stopping
            return ZmqStore(endpoint, is_master=True, timeout=seconds)  # or another program has it
        if ours or _state(store) is State.RETIRED:
            store.set_timeout(seconds)
            return store
        store.close()
        if _state(store) is State.SERVING or clock.monotonic() > deadline:
            raise endpoints.address_in_use(endpoint)
        time.sleep(_PAUSE)


def _connect(endpoint: str, seconds: float) -> Store:
    """Connect to rank 0's store, and not to that of a job which is just ending."""
    deadline = clock.monotonic() + seconds
    while True:
        try:
            store = ZmqStore(endpoint, timeout=max(deadline - clock.monotonic(), 0.01))
        except DistNetworkError as error:
            if clock.monotonic() < deadline:
                raise
            raise DistTimeoutError(f"rank 0 did not arrive: {error}", [0]) from None
        if _state(store) is not State.EXITING:
            store.set_timeout(seconds)
            return store
        store.close()
        if clock.monotonic() > deadline:
            raise DistTimeoutError(
                f"rank 0 did not arrive within {seconds:g} s: "
                f"an earlier job is still ending at {endpoint}",
                [0],
            )
        time.sleep(_PAUSE)
