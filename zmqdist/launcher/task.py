"""A function with its arguments, on its way from the launcher to the ranks.

The launcher writes the pickle and the large arrays into one anonymous file in memory, and sends its
descriptor down each rank's channel. The ranks map the file copy-on-write. So an array is copied
once, however many ranks there are, and a rank pays only for the pages that it writes to.
"""

from __future__ import annotations

import array
import contextlib
import enum
import errno
import marshal
import os
import pickle
import socket
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from shm import core
from zmqdist.host.descriptors import Descriptor, file_in_memory
from zmqdist.launcher import inheritance, settings
from zmqdist.launcher.inheritance import HasDescriptor
from zmqdist.serialization import frame, kept_globals
from zmqdist.serialization.changes import UnknowableError
from zmqdist.serialization.copies import Delivery, constant_parts
from zmqdist.serialization.kept_globals import Key
from zmqdist.serialization.pickling import Packed
from zmqdist.serialization.sent_globals import Holdings, SentGlobals

_FDS_IN_A_MESSAGE = 250  # the kernel's limit is 253
_MORE_FDS = 0


class Mode(enum.IntEnum):
    """How a rank runs a task. This is the one byte of the message that carries its file."""

    LAUNCH = 1  # form the default group, report the result, and exit
    SPAWN = 2  # pass the rank as the first argument, report the result, and exit
    STAY = 3  # report the result or the exception, and wait for the next task
    INTERNAL = 4  # as STAY, for the launcher's own functions, which Ctrl-C must not interrupt


class Task(NamedTuple):
    function: Callable[..., Any]
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = {}
    with_result: bool = True


class Parcel(NamedTuple):
    """A task with all that the ranks lack for it."""

    packed: Packed
    files: list[HasDescriptor]
    deliveries: list[Delivery]


class Packer:
    """Packs the tasks for one set of ranks, and remembers what those have been sent.

    If it `is_lasting`, the ranks stay, and keep what they do to a global that is an argument.
    """

    def __init__(self, is_lasting: bool = False) -> None:
        self._is_lasting = is_lasting
        self.sent = SentGlobals(inheritance.by_reference, strict=True)
        self._holdings, self._settings = Holdings(self.sent), settings.SentSettings()

    def pack(self, task: Task, pushed: Mapping[Key, Any] = {}) -> Parcel:
        _check(task)
        parts = task.function, *task.args, *task.kwargs.values()
        has_objects = any(type(each) is object or constant_parts(each) is None for each in parts)
        changes = self._settings.changes()
        surroundings = settings.split_surroundings(changes)
        try:
            with inheritance.Descriptors() as descriptors:
                packed, context = self.sent.pack(
                    (changes, *task), pushed, has_objects and self._is_lasting
                )
        except UnknowableError as error:
            raise ValueError(str(error)) from None
        except Exception as error:
            raise TypeError(f"the function or its arguments cannot be pickled: {error}") from error
        update, deliveries = self._holdings.news(context)
        pickles = [*(each.packed for each in deliveries), packed]
        counts = [(stream, len(buffers)) for stream, buffers in pickles]
        stream = pickle.dumps((descriptors.add_tracker(), update, surroundings, counts), 5)
        buffers = [buffer for _, buffers in pickles for buffer in buffers]
        return Parcel((stream, buffers), descriptors.files, deliveries)

    def confirm(self, parcel: Parcel | None) -> None:
        """Call this after each `pack`: with its parcel if all ranks have unpacked that."""
        if parcel:
            self.sent.release(parcel.deliveries)
            self._settings.confirm()
        else:
            self.sent.forget(lambda _: True)  # some ranks may have failed to load them
            self._holdings.modules = None


def pack_internal(function: Callable[[], None]) -> Parcel:
    """For one of the launcher's own functions, which must run whatever state the globals are in."""
    task = pickle.dumps(({}, *Task(function)))
    stream = pickle.dumps((None, kept_globals.Update(None, (), (), ()), {}, [(task, 0)]))
    return Parcel((stream, []), [], [])


def _check(task: Task) -> None:
    if not callable(task.function):
        raise TypeError(f"fn must be callable, not {type(task.function).__name__}")
    if not isinstance(task.args, list | tuple):
        raise TypeError(f"args must be a tuple, not {type(task.args).__name__}")
    for argument in (*task.args, *task.kwargs.values()):
        if type(argument) in inheritance.MADE_AFRESH:
            raise TypeError(
                f"{argument!r} cannot be pickled, since it works within one process only; "
                'pass a lock from multiprocessing.get_context("spawn") instead'
            )


def send_settings(channels: Iterable[socket.socket]) -> None:
    """The first message to a new rank, which bootstrap.py reads."""
    path = [os.path.abspath(entry) for entry in sys.path]
    data = marshal.dumps((path, [str(argument) for argument in sys.argv], sys.orig_argv))
    for channel in channels:
        with contextlib.suppress(ConnectionError):  # the job reports a rank that has died
            channel.setblocking(True)  # a long command line may not fit in the socket's buffer
            channel.sendall(len(data).to_bytes(8, "little") + data, socket.MSG_NOSIGNAL)
        channel.setblocking(False)


def send(channels: Iterable[socket.socket], parcel: Parcel, mode: Mode) -> None:
    memory = file_in_memory(b"zmqdist-task")
    with open(memory.fileno(), "wb", closefd=False) as file:
        file.writelines(frame.parts_of(parcel.packed))
    for channel in channels:
        send_files(channel, [*parcel.files, memory], mode)


def send_files(channel: socket.socket, files: Sequence[HasDescriptor], label: int = 1) -> None:
    """The label is a byte other than 0. Sending to a process that has died does nothing."""
    with contextlib.suppress(ConnectionError):
        if not files:
            channel.send(bytes([label]), socket.MSG_NOSIGNAL)
        for start in range(0, len(files), _FDS_IN_A_MESSAGE):
            end = start + _FDS_IN_A_MESSAGE
            byte = _MORE_FDS if end < len(files) else label
            fds = array.array("i", [file.fileno() for file in files[start:end]])
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, fds
            channel.sendmsg([bytes([byte])], [rights], socket.MSG_NOSIGNAL)


def open_channel(fd: int) -> socket.socket:
    """In a rank. The socket blocks, whatever the default timeout is."""
    channel = socket.socket(fileno=os.dup(fd))
    channel.setblocking(True)
    return channel


def receive_files(channel: socket.socket) -> tuple[int, list[Descriptor]] | None:
    """Wait for a label and its files. Returns None once the launcher has no more."""
    files: list[Descriptor] = []
    while True:
        message, fds, flags, _ = socket.recv_fds(channel, 1, _FDS_IN_A_MESSAGE)
        files += map(Descriptor, fds)
        for fd in fds:
            os.set_inheritable(fd, False)
        if flags & socket.MSG_CTRUNC:
            raise OSError(errno.EMFILE, "too many open files; raise the limit with ulimit -n")
        if not message:
            return None
        if message[0] != _MORE_FDS:
            return message[0], files


def unpack(files: list[Descriptor]) -> Task:
    """In a rank. It empties the list. The task's large arrays keep its file mapped."""
    try:
        fds = [file.fileno() for file in files]
        mapping = core.Mapping(fds[-1], os.fstat(fds[-1]).st_size, shared=False)
        stream, all_buffers = frame.read_frame(memoryview(mapping))
        tracker_index, update, surroundings, counts = pickle.loads(stream)
        buffers = iter(all_buffers)
        *deliveries, own = [(each, [next(buffers) for _ in range(count)]) for each, count in counts]
        inheritance.received_fds.set(fds)
        inheritance.adopt_tracker(tracker_index)
        settings.apply(surroundings)
        kept_globals.apply(update, deliveries)
        changes, *task = kept_globals.unpack(*own)
    finally:
        files.clear()
    settings.apply(changes)  # after the imports, as in a script
    return Task(*task)
