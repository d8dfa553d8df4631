"""Binding a socket, and giving its address back whatever children the process has forked."""

import os
import struct
import weakref

import zmq

from zmqdist.errors import DistNetworkError
from zmqdist.host import interrupts
from zmqdist.host.descriptors import Descriptor
from zmqdist.wire.endpoint import PathGuard, address_in_use, ipc_path
from zmqdist.wire.sockets import FLUSH_MS, Context, bind, new_socket


class Listener:
    """A ROUTER socket in a context of its own, so that closing can wait for the last replies.

    Connections get the `options` as they were at binding, whatever is set later.
    """

    def __init__(self, endpoint: str, **options: int) -> None:
        path = ipc_path(endpoint)
        self.context = Context()
        self.socket = new_socket(zmq.ROUTER, endpoint, self.context)
        self._guard: PathGuard | None = None
        try:
            for name, value in {"router_mandatory": 1, "backlog": 1024, **options}.items():
                setattr(self.socket, name, value)
            self._guard = PathGuard(path) if path else None
            with interrupts.postponed():  # closing would wait for a monitor that is half made
                self._fds = [self._bind(endpoint), *([self._guard.fd] if self._guard else [])]
            if path:
                os.chmod(path, 0o600)
        except BaseException:
            self.close()
            raise
        self.endpoint = endpoint if path else self.socket.getsockopt_string(zmq.LAST_ENDPOINT)
        _open.add(self)

    def hide(self) -> Descriptor:
        """Remove the ipc path, so that no kill leaves it behind; see `endpoint.of_descriptor`."""
        guard, path = self._guard, ipc_path(self.endpoint)
        assert guard and path
        handle = Descriptor(os.open(path, os.O_PATH))
        self._guard = None
        self._fds.remove(guard.fd)
        guard.release()
        return handle

    def close(self) -> None:
        """Closes the context's other sockets too. Nobody may be using any."""
        _open.discard(self)
        self.socket.close(linger=FLUSH_MS)
        self.context.destroy()
        if self._guard:
            self._guard.release()

    def _bind(self, endpoint: str) -> int:
        """Returns the listening descriptor, which ZeroMQ reveals only to a monitor socket."""
        with self.socket.get_monitor_socket(zmq.EVENT_LISTENING) as monitor:
            monitor.linger = 0
            try:
                bind(self.socket, endpoint)
                # pyzmq's own parser imports asyncio, which would slow every rank's start.
                _event, fd = struct.unpack("=HI", monitor.recv_multipart()[0])
                return int(fd)
            except zmq.ZMQError as error:
                if error.errno == zmq.EADDRINUSE:
                    raise address_in_use(endpoint) from None
                raise DistNetworkError(f"cannot listen on {endpoint}: {error.strerror}") from None
            except UnicodeDecodeError:
                raise DistNetworkError(
                    f"cannot listen on {endpoint}: pyzmq {zmq.__version__} takes only paths that "
                    "are valid UTF-8; upgrade it to 26.4 or later, or choose another path"
                ) from None
            finally:
                self.socket.disable_monitor()


_open: weakref.WeakSet[Listener] = weakref.WeakSet()


def _release_in_child() -> None:
    while _open:
        for fd in _open.pop()._fds:
            os.close(fd)


os.register_at_fork(after_in_child=_release_in_child)
