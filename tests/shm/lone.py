"""One rank's engine in a group whose other ranks never come, so that its calls stay pending."""

import contextlib
import mmap
from unittest import mock

from shm.boundary import Settings
from shm.core import Engine, Request, segment_bytes
from zmqdist.process_group import checks


@contextlib.contextmanager
def lone_engine(rank, size):
    settings = Settings(rank, tuple(range(size)), mailbox=1024, slot=32768)
    engine = Engine(
        mmap.mmap(-1, segment_bytes(settings)[-1]), settings, mock.Mock(), checks, Request
    )
    try:
        yield engine
    finally:
        engine.close()
        engine.poll()  # lets go of the aborted requests
