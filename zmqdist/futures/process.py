"""The caller's side of one worker: its process, and the batches of tasks that it holds."""

from __future__ import annotations

import concurrent.futures
import math
import os
import signal
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from shm.core import JOURNAL_BYTES, LONGEST_RECORD, Journal
from zmqdist.base import clock
from zmqdist.base.error_classes import also_as
from zmqdist.futures import messages, outcomes
from zmqdist.futures.payloads import Envelope, Packer, Payload
from zmqdist.futures.work import Run
from zmqdist.host.descriptors import Descriptor, file_in_memory
from zmqdist.launcher.lifelines import Lifelines
from zmqdist.launcher.output import Console
from zmqdist.launcher.rank import Rank
from zmqdist.launcher.task import send_files, send_settings
from zmqdist.serialization import frame
from zmqdist.serialization.sent_globals import Holdings
from zmqdist.wire.reactor import Reactor

_LOADING_SECONDS = 60.0  # on top of a task's timeout, since unpickling may import large libraries


@dataclass(eq=False)
class Batch:
    run: Run
    journal: Journal
    sent_at: float = field(default_factory=clock.monotonic)
    size: int = 0
    """Of its message, in bytes."""
    bytes_read: int = 0
    finished: int = 0

    def read(self) -> bytes:
        """The records that have not been read yet."""
        records = self.journal.read(self.bytes_read)
        self.bytes_read += len(records)
        return records

    def take_back(self) -> Run:
        """The tasks that have not started. Now they never will, in this batch."""
        rest = self.run.part(started := self.journal.take_back())
        del self.run.tasks[started:]
        return rest


class Worker:
    def __init__(
        self,
        place: int,
        packer: Packer,
        environment: Mapping[str, str],
        lifelines: Lifelines,
        console: Console,
        listener: Descriptor,
    ) -> None:
        self.place = place
        self.batches: deque[Batch] = deque()
        self.decoder = outcomes.Decoder()
        self.address: list[bytes] | None = None
        self.is_set_up = self.is_interrupted = self.is_dismissed = False
        self.is_leaving = False
        """It gets no more tasks."""
        self.is_exiting = False
        """Its channel has closed, so its end is a moment away."""
        self.tasks_done = 0
        self.kill_at = math.inf
        self._packer, self._holdings = packer, Holdings(packer.sent)
        self._batches_sent, self._has_tracker = 0, False
        self._folder: str | None = None
        self._timed_out_after: float | None = None
        self._progress: tuple[object, float] = None, 0.0

        files = [file_in_memory(b"zmqdist-journal") for _ in range(messages.JOURNALS)]
        for file in files:
            os.ftruncate(file.fileno(), JOURNAL_BYTES)
        self._journals = [Journal(file.fileno()) for file in files]
        self.greeting = messages.greeting(files[0].fileno())
        with lifelines.new() as lifeline:
            program = ["1", "tasks", "zmqdist.futures.worker"]
            self.rank = Rank(place, program, environment, lifeline.fileno(), console, {}, False)
        send_settings([self.rank.channel])
        send_files(self.rank.channel, [listener, *files])

    def hold(self, run: Run) -> Batch:
        """From here on the tasks count as this worker's, even if `send` is interrupted."""
        journal = self._journals[self._batches_sent % messages.JOURNALS]
        journal.open(len(run.tasks))
        self.batches.append(batch := Batch(run, journal))
        self._batches_sent += 1
        return batch

    def send(self, batch: Batch, reactor: Reactor) -> None:
        run, work, envelope = batch.run, batch.run.work, Envelope(self._packer)
        enclose, deliveries = envelope.enclose, self._packer.deliveries
        news = [
            (tuple(update), [enclose(deliveries[each]) for each in lacking])
            for update, lacking in map(self._holdings.news, run.contexts)
            if lacking or any(update)
        ]
        function, tasks = work.function and enclose(work.function), run.tasks
        if run.has_payloads:
            tasks = [enclose(task) if type(task) is Payload else task for task in tasks]
        tracker = None if self._has_tracker else envelope.descriptors.add_tracker()
        self._has_tracker |= tracker is not None
        folder, self._folder = None if run.folder == self._folder else run.folder, run.folder
        order = messages.Order(
            *(tracker, folder, news, function),
            *(work.copies, work.has_tuples, run.has_payloads, tasks),
        )
        stream, buffers = packed = messages.encode(order)
        batch.size = len(stream)
        if data := frame.to_bytes_within(packed, LONGEST_RECORD):
            batch.journal.order = data
        else:
            self.tell([stream, *buffers, messages.END], reactor)
        number = self._journals.index(batch.journal) + 1
        send_files(self.rank.channel, envelope.descriptors.files, number)

    def tell(self, frames: list[Any], reactor: Reactor) -> None:
        """A worker that has lost its connection is of no more use."""
        if not (self.address and reactor.reply(self.address, frames)):
            self.end(signal.SIGKILL, is_its_own_failure=True)

    def dismiss(self, seconds: float) -> None:
        """It exits as a program does, with its exit handlers, and is killed after `seconds`."""
        self.is_leaving = self.is_dismissed = True
        self.kill_at = clock.monotonic() + seconds
        if self.address:
            send_files(self.rank.channel, [], messages.STOP)
        else:  # it is still starting
            self.end(signal.SIGKILL, is_its_own_failure=True)

    def end(self, number: int, is_its_own_failure: bool = False) -> None:
        self.is_leaving = True
        self.rank.send_signal(number, ending=not is_its_own_failure)

    def is_overdue(self, now: float, seconds: float) -> bool:
        """Whether its task has been seen running for so long. Read the journal before this."""
        batch = self.batches[0]
        started, is_loading = batch.journal.started, batch.journal.is_loading
        if (state := (batch.sent_at, started, batch.finished, is_loading)) != self._progress[0]:
            self._progress = state, clock.monotonic()
        is_running = is_loading or started > batch.finished
        return is_running and now - self._progress[1] > seconds + _LOADING_SECONDS * is_loading

    def time_out(self, seconds: float) -> None:
        self._timed_out_after = seconds
        self.end(signal.SIGKILL)

    def cause_of_death(self) -> BaseException:
        if (seconds := self._timed_out_after) is not None:
            error = TimeoutError(f"the task did not finish within task_timeout={seconds:g} s")
            return also_as(concurrent.futures.TimeoutError, error)
        fate = self.rank.failure.describe() if self.rank.failure else "exited with code 0"
        return outcomes.broken(f"the worker (pid {self.rank.process.pid}) {fate}")
