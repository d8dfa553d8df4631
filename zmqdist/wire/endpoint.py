"""Endpoints: reading them, making them, and guarding an ipc path while a server uses it."""

import contextlib
import os
import re
import stat
import time

from shm.claim import claim, remove
from zmqdist.errors import DistNetworkError
from zmqdist.host import folder

_LONGEST_PATH = 107
# In /proc/net/unix: the flags of a listening socket, then its type, its state and its inode.
_LISTENING = rb" 00010000 \w+ \w+ +\d+ "


class AddressInUseError(DistNetworkError):
    """Another server listens there."""


def address_in_use(endpoint: str) -> AddressInUseError:
    return AddressInUseError(
        f"cannot listen on {endpoint}: the address is already in use; "
        "choose another port or path (with env://, set MASTER_PORT)"
    )


def private(name: str | None = None) -> str:
    """An ipc endpoint that only this user can reach; a new one unless `name` is given."""
    return parse(f"ipc://{folder.path()}/{name or os.urandom(8).hex()}")


def of_descriptor(fd: int) -> str:
    """The endpoint of a hidden listener, in a process that has been passed its descriptor."""
    return f"ipc:///proc/self/fd/{fd}"


def tcp(host: str, port: int, listening: bool = False) -> str:
    """The endpoint for a host and port. Numeric hosts and localhost need no name resolution.

    Debian resolves a host's own name to 127.0.1.1, while other hosts resolve it to an address that
    cannot be told from here. A server that is `listening` under that name takes every address.
    """
    if not 0 <= port <= 65535:
        raise ValueError(f"a port lies between 0 and 65535, not {port}")
    host = host.strip().strip("[]")
    address = {"localhost": "127.0.0.1", "*": "0.0.0.0"}.get(host.lower()) or _resolve(host)
    if listening and (address.startswith("127.") or address == "::1") and _is_own_name(host):
        address = "::" if ":" in address else "0.0.0.0"
    return f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}"


def _is_own_name(host: str) -> bool:
    import socket

    given, own = (name.lower().partition(".")[0] for name in (host, socket.gethostname()))
    return given == own and given not in ("localhost", "127")


def _resolve(host: str) -> str:
    import ipaddress
    import socket

    with contextlib.suppress(ValueError):
        return str(ipaddress.ip_address(host))
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise DistNetworkError(
            f"cannot resolve the host {host!r} ({error}); give an address such as 127.0.0.1"
        ) from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def parse(endpoint: str, listening: bool = False) -> str:
    """An endpoint as somebody typed it, in the form that ZeroMQ takes."""
    scheme, _, rest = endpoint.strip().partition("://")
    if scheme.lower() == "ipc" and rest and rest[0] not in "@*":
        path = os.path.abspath(os.path.expanduser(rest))
        if len(os.fsencode(path)) > _LONGEST_PATH:
            advice = "; set ZMQDIST_RUNTIME_DIR to a shorter one" if _is_private(path) else ""
            raise ValueError(f"the socket path {path} is longer than {_LONGEST_PATH} bytes{advice}")
        return f"ipc://{path}"
    if scheme.lower() == "tcp":
        from urllib.parse import urlsplit

        with contextlib.suppress(ValueError):
            parts = urlsplit(f"//{rest}")
            if parts.hostname and parts.port is not None:
                return tcp(parts.hostname, parts.port, listening)
    raise ValueError(f"{endpoint!r} is not an endpoint; write tcp://HOST:PORT or ipc:///PATH")


def ipc_path(endpoint: str) -> str | None:
    return endpoint.removeprefix("ipc://") if endpoint.startswith("ipc://") else None


def check_owner(endpoint: str) -> None:
    """Refuse an ipc socket that another user has put there."""
    path = ipc_path(endpoint)
    with contextlib.suppress(OSError):  # what cannot be seen cannot be connected to either
        if path and _is_private(path):
            folder.check_private()
        elif path and os.stat(path).st_uid != os.geteuid():
            raise DistNetworkError(f"the socket {path} belongs to another user")


def check_not_removed(endpoint: str) -> None:
    """Raise if a server still listens on an ipc path, but somebody has removed the file."""
    path = ipc_path(endpoint)
    if not path or os.path.exists(path):
        return
    with contextlib.suppress(OSError), open("/proc/net/unix", "rb") as table:
        if re.search(_LISTENING + re.escape(os.fsencode(path)) + b"\n", table.read()):
            raise DistNetworkError(
                f"the socket {path} has been removed while in use, perhaps by a cleaner of "
                "temporary files; set ZMQDIST_RUNTIME_DIR to a folder that is left alone"
            )


def _is_private(path: str) -> bool:
    return os.path.dirname(path) == folder.path()


class PathGuard:
    """Locks an ipc path for one server. ZeroMQ itself would replace whatever it found there."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._lock_path = path + folder.LOCK_SUFFIX
        self.fd = self._take_lock()
        try:
            self._check_vacant()
        except BaseException:
            self._drop_lock()
            raise

    def release(self) -> None:
        remove(self._path)
        self._drop_lock()

    def _take_lock(self) -> int:
        def create() -> int:
            return os.open(self._lock_path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)

        for _ in range(10):  # a sweep holds the lock for a moment
            try:
                fd = folder.create_inside(create) if _is_private(self._path) else create()
            except OSError as error:
                raise DistNetworkError(f"cannot listen on {self._path}: {error.strerror}") from None
            if claim(fd):
                return fd
            os.close(fd)
            time.sleep(0.01)
        raise address_in_use(f"ipc://{self._path}")

    def _check_vacant(self) -> None:
        if not os.path.lexists(self._path):
            return
        if not stat.S_ISSOCK(os.lstat(self._path).st_mode):
            raise DistNetworkError(f"cannot listen on {self._path}: it exists and is not a socket")
        import socket

        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if probe.connect_ex(self._path) == 0:
                raise address_in_use(f"ipc://{self._path}")

    def _drop_lock(self) -> None:
        if os.fstat(self.fd).st_size == 0:  # ours are empty; anything else is the user's file
            remove(self._lock_path)
        os.close(self.fd)
        folder.remove_if_empty()
