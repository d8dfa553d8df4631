"""A pool's queue, and the thread that starts, feeds and replaces its workers.

The queue stays in the caller, and a worker holds at most two batches. Whoever queues a task sends
it at once if a worker has room. Only the pool's own thread reads outcomes and completes futures,
and it never does so under the lock.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import signal
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from shm.core import Journal
from shm.reentry import is_held
from zmqdist.base import clock
from zmqdist.base.futures import Future
from zmqdist.futures import messages, scheduling
from zmqdist.futures.outcomes import Raised, broken
from zmqdist.futures.payloads import Packer, Payload
from zmqdist.futures.process import Batch, Worker
from zmqdist.futures.scheduling import Settings
from zmqdist.futures.work import Pace, Run, Waits, Work, was_interrupted
from zmqdist.host import folder, interrupts
from zmqdist.host.lifetime import Closer, Stage
from zmqdist.host.program import refuse_if_imported_by_multiprocessing
from zmqdist.host.threads import Daemon
from zmqdist.launcher.environment import on_cpus
from zmqdist.launcher.job import SHUTDOWN_SECONDS
from zmqdist.launcher.lifelines import Lifelines
from zmqdist.launcher.output import Console
from zmqdist.wire import endpoint
from zmqdist.wire.channels import Message
from zmqdist.wire.reactor import Reactor

_log = logging.getLogger(__name__)
_TICK = 0.02
_IDLE_TICK = 1.0
_INTERRUPT_SECONDS = 0.5  # for a task's `finally` blocks, between SIGINT and SIGKILL


class _SetUp(Work):
    def __init__(self, fail: Callable[[BaseException], None]) -> None:
        self._fail = fail

    def complete(self, first: int, outcomes: list[Any]) -> None:
        if type(outcome := outcomes[0]) is Raised:
            self._fail(broken(f"a worker's initializer failed: {outcome.error!r}", outcome.error))

    def cancel(self, first: int) -> None:
        pass


class Dispatcher:
    def __init__(self, settings: Settings, first_task: object) -> None:
        """Every worker starts with `first_task`, a function with its arguments."""
        self.settings, self.packer = settings, Packer(settings.max_workers, settings.maps_files)
        self.waits = Waits(self.interrupt)
        payload, needs = self.packer.pack(first_task, self.packer.store_for_many)
        self._set_up = Run(_SetUp(self._break), 0, [payload], [self.packer.provide(needs)])
        self._lock = threading.RLock()
        self._queue: deque[Run] = deque()
        self._workers: list[Worker] = []
        self._by_fd: dict[int, Worker] = {}
        self._completions: deque[Callable[[], None]] = deque()
        self._thread: Daemon | None = None
        self._has_ended: Future[None] = Future()
        self._is_shut_down = self._cancels = self._is_asleep = self._has_leftovers = False
        self._broken: BaseException | None = None
        self._latest_map: tuple[Payload | None, Pace] = None, Pace()
        self._useless_workers = 0
        self._active_at = self._tick_at = 0.0

    # For any thread

    def refuse_if_closed(self) -> None:
        if error := self._broken:
            raise broken(str(error), error.__cause__)
        if self._is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def pace_of(self, function: Payload) -> Pace:
        """A map of the same function as the last one starts with batches of that one's size."""
        latest = self._latest_map
        if latest[0] is not function:
            latest = self._latest_map = function, Pace()
        return latest[1]

    def put(self, run: Run) -> None:
        is_reentered = is_held(self._lock)  # by a signal handler or a finalizer
        with self._lock:
            self.refuse_if_closed()
            if not self._thread:
                with interrupts.postponed():  # or its thread could be started twice
                    self._open()
            self._queue.append(run)
            try:
                if not is_reentered:
                    self._dispatch()
            except BaseException:  # such as Ctrl-C, after which a worker may have half a batch
                self.interrupt()
                raise
            if self._is_asleep or (self._queue and len(self._workers) < self.settings.max_workers):
                self._is_asleep = False
                self._reactor.wake()

    def interrupt(self) -> None:
        """Cancel every task, even those that are running. The pool takes new ones afterwards."""
        if was_interrupted():  # otherwise this may be a signal handler inside a future's method
            self.waits.release_futures()
        with self._lock:
            self._cancel_queue(keeps_running=False)
            for worker in self._workers:
                if worker.batches and not worker.is_interrupted:
                    worker.is_interrupted = True
                    worker.kill_at = clock.monotonic() + _INTERRUPT_SECONDS
                    for batch in worker.batches:
                        batch.journal.take_back()
                    worker.end(signal.SIGINT)
        self._wake()

    def shut_down(self, cancel_futures: bool = False) -> None:
        """A finalizer may call this, without `cancel_futures`."""
        self._is_shut_down = True
        if cancel_futures:
            with self._lock:
                self._cancels = True
                for worker in self._workers:
                    for batch in worker.batches:
                        if not batch.run.work.is_running:
                            self._requeue(batch.take_back())
                unready = self.settings.max_workers - sum(w.is_set_up for w in self._workers)
                for run in itertools.islice(self._queue, unready):
                    run.work.begin()  # it only waits for its worker to start
                self._cancel_queue(keeps_running=True)
        self._wake()

    def join(self) -> None:
        if self._thread is threading.current_thread():
            return
        try:
            self.waits.release_futures()
            with self._lock:
                thread = self._thread
            if not thread:
                return
            self._has_ended.wait()  # which, unlike `join`, can be tried again after Ctrl-C
        except KeyboardInterrupt:
            self.interrupt()
            raise
        thread.join()
        self._thread = None

    def _wake(self) -> None:
        if self._thread:
            self._reactor.wake()

    def _open(self) -> None:
        refuse_if_imported_by_multiprocessing()
        self._reactor = Reactor(endpoint.private())
        try:
            self._listener = self._reactor.hide()
            self._lifelines, self._console = Lifelines(), Console(tags=False)
            (thread := Daemon("zmqdist-pool", self._serve)).start()
        except Exception:
            self._reactor.close()
            raise
        self._thread = thread

    # Under the lock

    def _dispatch(self) -> None:
        queue, settings = self._queue, self.settings
        while queue:
            run = queue[0]
            worker = scheduling.worker_for(run, self._workers, settings)
            if not worker and not run.work.is_abandoned:
                return
            if not (worker and run.work.begin()):
                queue.popleft()
                continue
            count = scheduling.batch_size(queue, worker, self._workers, settings)
            batch = worker.hold(run.part(0, count))
            run.first += count
            del run.tasks[:count]
            if not run.tasks:
                queue.popleft()
            worker.send(batch, self._reactor)

    def _requeue(self, run: Run) -> None:
        if run.tasks and run.work is not self._set_up.work:
            self._queue.appendleft(run)

    def _cancel_queue(self, keeps_running: bool) -> None:
        kept: deque[Run] = deque()
        for run in self._queue:
            if keeps_running and run.work.is_running:
                kept.append(run)
            else:
                self._completions.append(partial(run.work.cancel, run.first))
        self._queue = kept

    # The pool's own thread

    def _serve(self) -> None:
        closer = Closer(self, Stage.GROUPS, self._finish_at_exit, self._disown)
        try:
            while self._step():
                pass
        except BaseException as error:
            self._break(broken(f"the pool has failed: {error!r}", error))
        finally:
            try:
                self._close()
            finally:
                self._has_ended.set_result(None)
                closer()

    def _step(self) -> bool:
        """Returns False once the pool has finished."""
        with self._lock:
            is_busy = self._queue or any(w.batches or w.is_leaving for w in self._workers)
            if self._is_shut_down and not (is_busy or self._workers or self._completions):
                return False
            now = clock.monotonic()
            self._active_at = now if is_busy else self._active_at
            self._is_asleep = now > self._active_at + _IDLE_TICK
        if not is_busy:
            self._sweep()
        is_exiting = any(worker.is_exiting for worker in self._workers)
        seconds = _TICK / 20 if is_exiting else _IDLE_TICK if self._is_asleep else _TICK
        for fd in self._reactor.listen(seconds, self._on_message, self._on_message):
            if not (worker := self._by_fd[fd]).rank.read(fd):
                worker.is_exiting |= fd == worker.rank.channel.fileno()
                self._unwatch(fd)
        for worker in self._workers:
            self._end_batches(worker)
        if (now := clock.monotonic()) >= self._tick_at or is_exiting:
            self._tick_at = now + _TICK
            self._tick(now)
        self._adjust_workers()
        self._run_completions()
        return True

    def _on_message(self, message: Message) -> None:
        for worker in self._workers:
            if worker.address and worker.address[0] == message.sender:
                worker.decoder.messages.append(message.body[:-1])
                worker.tell([messages.RECEIVED], self._reactor)
            elif not (worker.address or worker.is_leaving) and worker.greeting == message.body[0]:
                with self._lock:
                    worker.address = [message.sender, b""]
                    worker.send(worker.hold(self._set_up.part(0)), self._reactor)

    def _end_batches(self, worker: Worker) -> None:
        while worker.rank.batch_seconds and not worker.is_interrupted:
            batch, seconds = worker.batches[0], worker.rank.batch_seconds.pop(0)
            if not worker.is_set_up:  # first, since it may have failed
                self._collect(worker, batch, batch.read())
                self._run_completions()
            records = batch.read()
            with self._lock:
                if worker.is_interrupted:
                    self._collect(worker, batch, records)
                    return
                self._requeue(batch.take_back())
                worker.batches.popleft()
                if worker.is_set_up:
                    scheduling.note_end(batch, seconds)
                    worker.tasks_done += len(batch.run.tasks)
                    self._useless_workers = 0
                worker.is_set_up = True
                batch.run.tasks.clear()  # which ends their loans
                self._advance()
            self._collect(worker, batch, records)

    def _collect(self, worker: Worker, batch: Batch, records: bytes) -> None:
        if records and not worker.is_interrupted:
            outcomes = Journal.decode(records, worker.decoder.decode)
            first, batch.finished = batch.run.first + batch.finished, batch.finished + len(outcomes)
            self._completions.append(partial(batch.run.work.complete, first, outcomes))

    def _advance(self) -> None:
        if self._broken:
            self._fail_queue(self._broken)
        elif self._cancels:
            self._cancel_queue(keeps_running=True)
        self._dispatch()
        if not self._queue:
            for batch in scheduling.batches_to_share(self._workers, self.settings):
                self._requeue(batch.take_back())
            self._dispatch()

    def _tick(self, now: float) -> None:
        self.packer.lender.trim()
        for worker in self._workers.copy():
            worker.decoder.borrower.trim()
            for tagger in worker.rank.taggers:
                tagger.show_if_paused(now)
            if now >= worker.kill_at:
                worker.end(signal.SIGKILL)
            with self._lock:
                worker.rank.poll()
            if worker.rank.ended:
                self._replace(worker)
            elif worker.batches and worker.is_set_up and not worker.is_leaving:
                self._collect(worker, worker.batches[0], worker.batches[0].read())
                with self._lock:
                    self._check_batches(worker, now)
        with self._lock:
            self._advance()

    def _check_batches(self, worker: Worker, now: float) -> None:
        is_overdue = worker.is_overdue(now, self.settings.task_timeout)
        for batch in reversed(worker.batches):
            if is_overdue or batch.run.work.is_abandoned:
                self._requeue(batch.take_back())
        # No other task can start now, so only this one would be lost.
        first = worker.batches[0]
        if is_overdue and not (first.journal.read(first.bytes_read) or worker.decoder.messages):
            worker.time_out(self.settings.task_timeout)

    def _replace(self, worker: Worker) -> None:
        """It has ended. Fail the task that it was running, and queue the others again."""
        with self._lock:  # or another thread could be writing to its channel when that is closed
            worker.is_leaving = True
        self._end_batches(worker)
        for batch in worker.batches:
            self._collect(worker, batch, batch.read())
        self._release(worker)
        error, failure = worker.cause_of_death(), worker.rank.failure
        with self._lock:
            self._workers.remove(worker)
            was_useful = worker.is_interrupted or worker.is_dismissed
            for batch in reversed(worker.batches):
                run, index = batch.run, batch.finished
                is_at_fault = batch.journal.started > index or batch.journal.is_loading
                if worker.is_interrupted:
                    self._completions.append(partial(run.work.cancel, run.first + index))
                elif is_at_fault and worker.is_set_up and index < len(run.tasks):
                    fail = partial(run.work.complete, run.first + index, [Raised(error)])
                    self._completions.append(fail)
                    self._requeue(run.part(index + 1))
                    was_useful = True
                else:
                    self._requeue(run.part(index))
        self._useless_workers += not was_useful
        has_raised = bool(failure and failure.traceback) and not worker.is_set_up
        if has_raised or self._useless_workers > self.settings.max_workers + 2:
            self._break(broken(f"the pool's workers cannot start; {error}"))

    def _adjust_workers(self) -> None:
        """Dismiss those that are no longer needed, and start one if tasks are waiting for it."""
        with self._lock:
            has_finished = self._is_shut_down and not self._queue
            has_finished = has_finished and not any(
                w.is_set_up and w.batches for w in self._workers
            )
            for worker in self._workers:
                is_spent = worker.tasks_done >= self.settings.max_tasks_per_child
                if not worker.is_leaving and not worker.batches and (has_finished or is_spent):
                    worker.dismiss(SHUTDOWN_SECONDS)
            wanted = scheduling.workers_to_start(self._queue, self._workers, self.settings)
        for _ in range(wanted):
            try:
                place = scheduling.free_place(self._workers, self.settings)
                with on_cpus(self.settings.cpus[place]):
                    worker = Worker(
                        *(place, self.packer, self.settings.environment, self._lifelines),
                        *(self._console, self._listener),
                    )
            except OSError as error:
                if not self._workers:  # otherwise those do the work
                    self._break(broken(f"the pool cannot start a worker: {error}", error))
                return
            with self._lock:
                self._workers.append(worker)
            for fd in worker.rank.readers:
                self._by_fd[fd] = worker
                self._reactor.watch(fd)

    def _run_completions(self) -> None:
        while self._completions:
            try:
                self._completions.popleft()()
            except BaseException:  # a future logs its callbacks' other exceptions itself
                _log.exception("a future's callback raised")

    def _break(self, error: BaseException) -> None:
        """Take no more tasks, and fail those that are queued."""
        with self._lock:
            self._broken, self._is_shut_down = self._broken or error, True
            self._fail_queue(self._broken)

    def _fail_queue(self, error: BaseException) -> None:
        while self._queue:
            run = self._queue.popleft()
            failure = Raised(broken(str(error), error.__cause__))
            self._completions.append(partial(run.work.complete, run.first, [failure]))

    def _unwatch(self, fd: int) -> None:
        if self._by_fd.pop(fd, None):
            self._reactor.unwatch(fd)

    def _release(self, worker: Worker) -> None:
        for fd in worker.rank.readers:
            self._unwatch(fd)
        worker.rank.close()
        self._has_leftovers |= not worker.rank.ended_well()

    def _sweep(self) -> None:
        """Only while no task runs, since a dead worker's loans may hold unread results."""
        if self._has_leftovers:
            self._has_leftovers = False
            folder.sweep()

    def _close(self) -> None:
        """Workers are left only if this thread has failed."""
        with self._lock:
            workers, self._workers = self._workers, []
            for batch in (batch for worker in workers for batch in worker.batches):
                self._requeue(batch.run.part(batch.finished))
            if self._broken:
                self._fail_queue(self._broken)
        self._run_completions()
        with contextlib.ExitStack() as stack:
            stack.callback(self._sweep)
            for part in (self._reactor, self._lifelines, self.packer):
                stack.callback(part.close)
            for worker in workers:
                stack.callback(self._release, worker)
        del self._listener, self._set_up

    def _finish_at_exit(self) -> None:
        self.shut_down()
        self.join()

    def _disown(self) -> None:
        """In a forked child, which must not keep the workers alive if the caller is killed."""
        self._lock, self._thread = threading.RLock(), None
        self._lifelines.close()
        for worker in self._workers:
            worker.rank.close_pipes()
        self._workers = []
