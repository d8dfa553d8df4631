"""In a rank: runs the tasks that the launcher sends, and reports what each returned or raised."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from typing import Any

from zmqdist.launcher import task as tasks
from zmqdist.launcher.task import Mode

Report = Callable[..., None]


def serve(fd: int, report: Report, report_error: Report) -> None:
    """Returns after a task that is the rank's last, or when the launcher has no more."""
    _fork_by_default()
    pid, channel = os.getpid(), socket.socket(fileno=os.dup(fd))
    with channel:
        while os.getpid() == pid and (received := tasks.receive(channel)):
            mode, fds = received
            if mode in (Mode.LAUNCH, Mode.SPAWN):
                report("result", _run(mode, tasks.unpack(fds)))
                return
            from zmqdist.launcher import recovery

            try:
                recovery.note_idle(False)
                if mode is Mode.STAY:
                    recovery.remember_groups()
                with _interruptible(mode is Mode.STAY):
                    task = tasks.unpack(fds)
                    if mode is Mode.STAY:
                        report("started")
                    result = _run(mode, task)
            except BaseException as error:
                if os.getpid() != pid:  # in a child that the task has forked
                    raise
                recovery.abandon_groups()
                report_error("raised", error)
            else:
                recovery.note_idle(True)
                report("result", result)


def pickle_exception(error: BaseException) -> bytes | None:
    """For the caller's `__cause__`."""
    with contextlib.suppress(Exception):  # the traceback is reported anyway
        if isinstance(error, Exception):
            from zmqdist.rpc.core.exceptions import describe

            return pickle.dumps(describe(error, "", same_program=True)._replace(origin=""))
    return None


def _run(mode: Mode, task: tasks.Task) -> bytes:
    """Returns the pickled result."""
    function, args, kwargs, with_result = task
    if mode is Mode.SPAWN:  # the function must be able to set variables before numpy is loaded
        result = function(int(os.environ["RANK"]), *args, **kwargs)
        return pickle.dumps((pickle.dumps(result if with_result else None), []))

    from zmqdist.api.groups import init_process_group
    from zmqdist.serialization.pickling import pack

    if mode is Mode.LAUNCH:
        init_process_group()
    stream, buffers = pack(function(*args, **kwargs), same_program=True)
    return pickle.dumps((stream, [bytearray(buffer) for buffer in buffers]), 5)


@contextlib.contextmanager
def _interruptible(allowed: bool) -> Iterator[None]:
    """SIGINT raises inside the block if that is `allowed`, and does nothing after it.

    So an interrupt that was meant for a task cannot end the rank if it comes a moment too late.
    """

    def interrupt(*_: object) -> None:
        if allowed:
            raise KeyboardInterrupt

    try:
        signal.signal(signal.SIGINT, interrupt)
        yield
    finally:
        allowed = False


def _fork_by_default() -> None:
    """Python 3.14's usual way to start a process runs `__main__`'s file again, which may be missing
    or may launch the job once more. The function can still choose another way."""
    if sys.version_info >= (3, 14):
        import multiprocessing

        default: Any = multiprocessing.context._default_context
        default._default_context = multiprocessing.get_context("fork")
