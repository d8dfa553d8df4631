"""A function with its arguments, on its way from the launcher to the ranks.

The launcher writes the pickle and the large arrays into one anonymous file in memory, and sends its
descriptor down each rank's channel. The ranks map the file copy-on-write. So an array is copied
once, however many ranks there are, and a rank pays only for the pages that it writes to.
"""

from __future__ import annotations

import contextlib
import ctypes
import enum
import marshal
import mmap
import os
import pickle
import socket
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from zmqdist.launcher import inheritance
from zmqdist.launcher.globals import SentGlobals

_ALIGNMENT = 64
_FDS_IN_A_MESSAGE = 250  # the kernel's limit is 253
_MORE_FDS = 0
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
_libc.mmap.restype = ctypes.c_void_p
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t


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


def pack(task: Task, sent_globals: SentGlobals | None = None) -> inheritance.Pickled:
    if not callable(task.function):
        raise TypeError(f"fn must be callable, not {type(task.function).__name__}")
    if not isinstance(task.args, list | tuple):
        raise TypeError(f"args must be a tuple, not {type(task.args).__name__}")
    for argument in (*task.args, *task.kwargs.values()):
        if type(argument) in inheritance.MADE_AFRESH:
            raise TypeError(
                f"{argument!r} cannot be pickled, since it works within one process only; "
                "pass one of multiprocessing's locks instead"
            )
    try:
        return inheritance.dumps(tuple(task), sent_globals or SentGlobals(remember=False))
    except Exception as error:
        raise TypeError(f"the function or its arguments cannot be pickled: {error}") from error


def send_settings(channels: Iterable[socket.socket]) -> None:
    """The first message to a new rank, which bootstrap.py reads."""
    path = [os.path.abspath(entry) for entry in sys.path]
    data = marshal.dumps((path, [str(argument) for argument in sys.argv], sys.orig_argv))
    for channel in channels:
        with contextlib.suppress(ConnectionError):  # the job reports a rank that has died
            channel.setblocking(True)  # a long command line may not fit in the socket's buffer
            channel.sendall(len(data).to_bytes(8, "little") + data)
        channel.setblocking(False)


def send(channels: Iterable[socket.socket], pickled: inheritance.Pickled, mode: Mode) -> None:
    with open(_create_file_in_memory(), "wb") as file:
        marshal.dump((pickled.stream, [len(buffer) for buffer in pickled.buffers]), file)
        for buffer in pickled.buffers:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            file.write(buffer)
        file.flush()
        fds = [*pickled.fds, file.fileno()]
        for channel in channels:
            with contextlib.suppress(ConnectionError):
                for start in range(0, len(fds), _FDS_IN_A_MESSAGE):
                    end = start + _FDS_IN_A_MESSAGE
                    byte = _MORE_FDS if end < len(fds) else mode
                    socket.send_fds(channel, [bytes([byte])], fds[start:end])


def receive(channel: socket.socket) -> tuple[Mode, list[int]] | None:
    """In a rank: wait for a task. Returns None once the launcher has no more."""
    fds: list[int] = []
    while True:
        message, more, _, _ = socket.recv_fds(channel, 1, _FDS_IN_A_MESSAGE)
        fds += more
        if not message:
            return None
        if message[0] != _MORE_FDS:
            return Mode(message[0]), fds


def unpack(fds: list[int]) -> Task:
    """In a rank. The task's large arrays keep the file mapped for as long as they live."""
    for fd in fds:
        os.set_inheritable(fd, False)
    try:
        memory = _map_copy_on_write(fds[-1])
    finally:
        os.close(fds[-1])
    stream, lengths = marshal.loads(memory)
    end, buffers = len(memory), []
    for length in reversed(lengths):  # each starts at the last aligned place that leaves it room
        end = (end - length) // _ALIGNMENT * _ALIGNMENT
        buffers.append(memory[end : end + length])
    return Task(*inheritance.loads(inheritance.Pickled(stream, buffers[::-1], fds[:-1])))


def _create_file_in_memory() -> int:
    """conda's builds of Python lack `os.memfd_create`."""
    fd: int = _libc.memfd_create(b"zmqdist-task", _CLOSE_ON_EXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def _map_copy_on_write(fd: int) -> memoryview:
    """`mmap.mmap` would hold a descriptor for each task whose arrays the rank keeps."""
    size = os.fstat(fd).st_size
    address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE, fd, 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), f"cannot map a task of {size} bytes")
    memory = (ctypes.c_char * size).from_address(address)
    weakref.finalize(memory, _libc.munmap, address, size).atexit = False
    return memoryview(memory).cast("B")


def result_of(packed: bytes) -> Any:
    stream, buffers = pickle.loads(packed)
    return pickle.loads(stream, buffers=buffers)
