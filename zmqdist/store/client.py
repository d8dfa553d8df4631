"""The stores that have a server: ZmqStore on any endpoint, TCPStore on a host and port."""

from __future__ import annotations

import operator
import threading
from typing import Any

from zmqdist.base.units import Timeout, to_seconds
from zmqdist.errors import DistStoreError
from zmqdist.host.lifetime import Closer, Stage
from zmqdist.store.base import DEFAULT_TIMEOUT, Store
from zmqdist.store.connection import Connection
from zmqdist.store.protocol import Request
from zmqdist.store.server import Server
from zmqdist.wire import endpoint as endpoints


class ZmqStore(Store):
    """A store that one process, its master, serves at a ZeroMQ endpoint.

    Clients may start before the master. When the master drops its store or ends, the server stays
    until its clients have gone. `close()` stops it at once.

    Args:
        endpoint: "ipc:///PATH" or "tcp://HOST:PORT".
        world_size: The number of users, the master included, if the master should know of them.
        is_master: Serve the store from a thread of this process. Exactly one user passes True.
        timeout: Seconds or a `timedelta` for connecting, and for each read or wait.
        wait_for_workers: With `world_size`, the master waits here until the others have connected.

    Raises:
        DistNetworkError: The master cannot listen there, or a client found no master in time.
        DistStoreError: The master's clients did not connect in time.
    """

    def __init__(
        self,
        endpoint: str,
        world_size: int | None = None,
        is_master: bool = False,
        timeout: Timeout = DEFAULT_TIMEOUT,
        wait_for_workers: bool = True,
    ) -> None:
        self._seconds = to_seconds(timeout)
        self.endpoint = endpoints.parse(endpoint, listening=is_master)
        self._server: Server | None = None
        workers = 0 if world_size is None else operator.index(world_size) - 1
        if is_master:
            self._server = Server(self.endpoint, workers)
            self.endpoint = self._server.endpoint
        elif self.endpoint.startswith("tcp://") and self.endpoint.endswith(":0"):
            raise ValueError("port 0 lets a master pick a port; a client needs the master's .port")
        self._handle = _Handle(self.endpoint, self._seconds, self._server)
        if self._server and workers > 0 and wait_for_workers:
            self._await_workers(self._server, workers)

    def close(self) -> None:
        """Disconnect. On the master, also stop the server at once."""
        if self._is_clone:
            return
        if self._server:
            self._server.retire(within=0)
        self._handle.release()
        if self._server:
            self._server.join()

    def _release(self) -> None:
        self._handle.release()

    def _execute(self, request: Request) -> Any:
        return self._handle.connection.execute(request)

    def _await_workers(self, server: Server, workers: int) -> None:
        try:
            if not server.workers_came.wait(min(self._seconds, threading.TIMEOUT_MAX)):
                raise DistStoreError(
                    f"timeout after {self._seconds:g} s: {server.absent_workers} of {workers} "
                    f"clients have not connected to {self.endpoint}"
                )
        except BaseException:
            self.close()
            raise


class TCPStore(ZmqStore):
    """A store that one process, its master, serves on a TCP port. It has no authentication.

    Args:
        host_name: The master's address. The master listens on that address only, or on all of
            them if this is its host's own name and resolves to loopback, as on Debian.
        port: The master's port. With 0 the master picks a free one, which is then its `port`.
        world_size: The number of users, the master included, if the master should know of them.
        is_master: Serve the store from a thread of this process. Exactly one user passes True.
        timeout: Seconds or a `timedelta` for connecting, and for each read or wait.
        wait_for_workers: With `world_size`, the master waits here until the others have connected.
        multi_tenant: Ignored; accepted for programs written for torch.
        use_libuv: Ignored; accepted for programs written for torch.

    Raises:
        DistNetworkError: The master cannot listen there, or a client found no master in time.
        DistStoreError: The master's clients did not connect in time.

    Example:
        >>> master = dist.TCPStore("127.0.0.1", 0, is_master=True)
        >>> client = dist.TCPStore("127.0.0.1", master.port)
        >>> client.add("visitors", 1)
        1
        >>> master.close()
    """

    def __init__(
        self,
        host_name: str,
        port: int,
        world_size: int | None = None,
        is_master: bool = False,
        timeout: Timeout = DEFAULT_TIMEOUT,
        wait_for_workers: bool = True,
        multi_tenant: bool = False,
        use_libuv: bool = True,
    ) -> None:
        del multi_tenant, use_libuv  # accepted for scripts written for torch
        port = int(port) if isinstance(port, str) else operator.index(port)
        endpoint = endpoints.tcp(host_name, port, listening=is_master)
        super().__init__(endpoint, world_size, is_master, timeout, wait_for_workers)
        self.host = host_name
        self.port = int(self.endpoint.rpartition(":")[2])


class _Handle:
    """What a store and its clones share. When the last of them goes, the server is told."""

    def __init__(self, endpoint: str, seconds: float, server: Server | None) -> None:
        def release() -> None:
            if server:
                server.retire()
            connection.close()

        try:
            timeout = max(seconds, 10) if server else seconds  # our own server is sure to answer
            connection = self.connection = Connection(endpoint, timeout, worker=not server)
        except BaseException:
            if server:
                server.retire(within=0)
            raise
        self.release = Closer(self, Stage.CLIENTS, release)
