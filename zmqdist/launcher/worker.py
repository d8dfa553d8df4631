"""In a rank: runs the tasks that the launcher sends, and reports what each returned or raised."""

from __future__ import annotations

import contextlib
import os
import pickle
from collections.abc import Callable, Iterator

from zmqdist.host import interrupts
from zmqdist.host.descriptors import Descriptor
from zmqdist.launcher import task as tasks
from zmqdist.launcher.task import Mode
from zmqdist.serialization import frame, kept_globals
from zmqdist.serialization.definitions import LAUNCHER
from zmqdist.serialization.pickling import pack

Report = Callable[..., None]


def serve(fd: int, report: Report, report_error: Report) -> None:
    """Returns after a task that is the rank's last, or when the launcher has no more."""
    pid, channel = os.getpid(), tasks.open_channel(fd)
    kept = _KeptReporter(report)
    with channel:
        while os.getpid() == pid and (received := tasks.receive_files(channel)):
            mode, files = Mode(received[0]), received[1]
            if mode in (Mode.LAUNCH, Mode.SPAWN):
                report("result", _run(mode, tasks.unpack(files)))
                return
            from zmqdist.launcher import recovery

            try:
                recovery.note_idle(False)
                if mode is Mode.STAY:
                    recovery.remember_groups()
                with _interruptible(mode is Mode.STAY):
                    result = _unpack_and_run(mode, files, report)
            except BaseException as error:
                if os.getpid() != pid:  # in a child that the task has forked
                    raise
                recovery.abandon_groups()
                kept.report_if_changed()
                report_error("raised", error)
            else:
                recovery.note_idle(True)
                kept.report_if_changed()
                report("result", result)


def pickle_exception(error: BaseException) -> bytes | None:
    """For the caller's `__cause__`."""
    with contextlib.suppress(Exception):  # the traceback is reported anyway
        if isinstance(error, Exception):
            from zmqdist.serialization.exceptions import describe

            return pickle.dumps(describe(error, receiver=LAUNCHER))
    return None


class _KeptReporter:
    def __init__(self, report: Report) -> None:
        self._report = report
        self._last: object = None

    def report_if_changed(self) -> None:
        if (now := kept_globals.after_task()) != self._last:
            self._report("kept", now[0], tuple(now[1]))
            self._last = now


def _unpack_and_run(mode: Mode, files: list[Descriptor], report: Report) -> bytes:
    """The task is gone when this returns, so that its code does not count as kept."""
    task = tasks.unpack(files)
    if mode is Mode.STAY:
        report("started")
    return _run(mode, task)


def _run(mode: Mode, task: tasks.Task) -> bytes:
    """Returns the pickled result."""
    function, args, kwargs, with_result = task
    if mode is Mode.SPAWN:  # the function must be able to set variables before numpy is loaded
        args = (int(os.environ["RANK"]), *args)
    elif mode is Mode.LAUNCH:
        from zmqdist.api.groups import init_process_group

        init_process_group()
    result = function(*args, **kwargs)
    return frame.to_bytes(pack(result if with_result else None, LAUNCHER))


@contextlib.contextmanager
def _interruptible(allowed: bool) -> Iterator[None]:
    """SIGINT raises inside the block if that is `allowed`, and does nothing after it.

    So an interrupt that was meant for a task cannot end the rank if it comes a moment too late.
    """

    def interrupt(*_: object) -> None:
        if allowed:
            raise KeyboardInterrupt

    try:
        interrupts.set_handler(interrupt)
        yield
    finally:
        allowed = False
