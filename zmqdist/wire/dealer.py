"""Requests that do not wait for a reply: a DEALER that writes the same envelope as REQ."""

import zmq

from zmqdist.host.descriptors import require_descriptors
from zmqdist.wire.endpoint import check_not_removed, check_owner
from zmqdist.wire.sockets import FLUSH_MS, Context, Frames, new_socket, send_frames


class Dealer:
    """Never blocks or drops, so the caller bounds what is in flight. One thread at a time."""

    def __init__(self, endpoint: str, context: Context) -> None:
        check_owner(endpoint)
        check_not_removed(endpoint)
        require_descriptors()
        self._socket = new_socket(zmq.DEALER, endpoint, context)
        self._socket.sndhwm = self._socket.rcvhwm = 0
        self._socket.connect(endpoint)

    def send(self, label: bytes, body: Frames) -> None:
        send_frames(self._socket, [label, b"", *body])

    def close(self, flush: bool) -> None:
        self._socket.close(linger=FLUSH_MS if flush else 0)
