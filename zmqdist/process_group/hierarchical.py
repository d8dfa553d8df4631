"""The communicator for ranks on several hosts.

Its engine shares no memory. It checks arguments, makes plans, keeps calls in order and matches
messages as on one host, and hands every payload to the gloo transport.
"""

from __future__ import annotations

import contextlib
import mmap
import weakref
from collections.abc import Callable, Iterator
from hashlib import blake2b
from typing import Any

from shm.boundary import Settings
from shm.core import Engine, Request, pieces, segment_bytes
from shm.requests import Collective, collective, message
from zmqdist.errors import DistBackendError, MismatchError
from zmqdist.process_group import checks
from zmqdist.process_group.communicator import Communicator
from zmqdist.process_group.failure_detector import FailureDetector
from zmqdist.process_group.mismatch import collective_mismatch, describe_call
from zmqdist.process_group.single_host import SingleHostCommunicator
from zmqdist.process_group.work import Work
from zmqdist.store.base import Store
from zmqdist.store.prefix import PrefixStore
from zmqdist.transports.gloo.collectives import HierarchicalCollectives
from zmqdist.transports.gloo.connection import Connection, GlooError
from zmqdist.transports.gloo.messages import GlooMessages

_UNUSED_BYTES = 32  # the least that a mailbox and a slot can have


class HierarchicalCommunicator(Communicator):
    """`hosts` lists each host's group ranks, and `local` joins those of this one."""

    def __init__(
        self,
        local: SingleHostCommunicator,
        hosts: list[list[int]],
        rank: int,
        global_ranks: tuple[int, ...],
        store: Store,
    ) -> None:
        title, seconds = local.detector.title, local.detector.seconds
        detector = FailureDetector(title, rank, global_ranks, [], seconds, weakref.WeakSet())
        super().__init__(detector, local.sizes, None)
        # It counts as oversubscribed, since it waits for other threads, which need the GIL.
        settings = Settings(rank, global_ranks, _UNUSED_BYTES, _UNUSED_BYTES)
        settings = settings._replace(is_oversubscribed=True, spans_hosts=True)
        private = mmap.mmap(-1, segment_bytes(settings)[-1], mmap.MAP_PRIVATE)
        self.engine = Engine(private, settings, self, checks, Work)
        self.all_gather_bytes = self._all_gather_bytes
        self._local = local
        everyone = Connection(PrefixStore("everyone", store), rank, len(global_ranks), seconds)
        self._collectives = HierarchicalCollectives(
            local.engine, everyone, hosts, PrefixStore("leaders", store)
        )
        self._messages = GlooMessages(everyone, self.engine, detector.disconnected.add)
        detector.begin(self.engine, self.disconnect)

    def carried(self) -> tuple[tuple[int, int], ...]:
        return self._local.carried()

    def set_timeout(self, seconds: float) -> None:
        super().set_timeout(seconds)
        self._local.set_timeout(seconds)
        self._collectives.set_timeout(seconds)

    def disown(self) -> None:
        super().disown()
        self._local.disown()

    def _close_transports(self, flush: bool) -> None:
        self._local.close()
        self._collectives.disconnect()
        self._messages.join()

    def _all_gather_bytes(
        self, operation: str, string: bytes, more: bool, then: Callable[[list[bytes]], Any]
    ) -> Any:
        signature = int.from_bytes(blake2b(operation.encode(), digest_size=8).digest(), "little")

        def task() -> Any:
            with self._ending_on_error(operation, None):
                if not (lengths := self._collectives.agree(signature, 0, 1 + len(string))):
                    return self._mismatch(operation, f"{operation}\0".encode())
                flagged = self._collectives.all_gather_bytes(bytes([more]) + string, lengths)
            strings = [each[1:] for each in flagged]
            return then(strings) if any(each[0] for each in flagged) else strings

        return self.engine.run_task(operation, task, False)

    def _mismatch(self, operation: str, description: bytes) -> MismatchError:
        lengths = self._collectives.agree(0, 0, len(description))
        assert lengths
        descriptions = self._collectives.all_gather_bytes(description, lengths)
        where = f"{operation} on {self.detector.title}"
        return collective_mismatch(where, self.detector.global_ranks, descriptions)

    @contextlib.contextmanager
    def _ending_on_error(self, operation: str, call: Collective | None) -> Iterator[None]:
        """Ending the group closes its connections, which is how the other hosts learn of it."""
        detector, local = self.detector, self._local.detector
        try:
            with self._collectives.until(call.deadline if call else None):
                yield
        except GlooError as error:
            if call:
                local.blame(call, local.gone())
            problem = f"{operation} on {detector.title} failed between hosts, in gloo: {error}"
            detector.fail(local.failure or DistBackendError(problem))
            raise detector.error() from None
        except DistBackendError as error:
            detector.fail(error)
            raise detector.error() from None
        except BaseException:
            self.disconnect()
            raise

    # The engine's hooks

    def carry(self, request: Request) -> MismatchError | None:
        call = collective(request)
        with self._ending_on_error(call.operation, call):
            if not self._collectives.agree(call.signature, call.balance):
                description = describe_call(call, self.detector.rank, self.detector.global_ranks)
                return self._mismatch(call.operation, description)
            self._collectives.carry(call, *pieces(request))
        return None

    def disconnect(self) -> None:
        self.engine.end()
        self._local.detector.fail(self.detector.error())
        self._collectives.disconnect()

    def transfer(self, request: Request) -> None:
        self._messages.listen()
        if (send := message(request)).operation == "send":
            ((payload,), _) = pieces(request)
            self._messages.send(request, send, payload)
