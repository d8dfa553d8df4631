import contextlib
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

from tests.failures.interrupts import with_handler
from zmqdist.wire.listener import Listener


def interrupt_each_point():
    made = []

    def listen():
        made.append(Listener("tcp://127.0.0.1:*"))

    listen()
    for at in range(1, with_handler(listen)):
        while made:
            made.pop().close()
        with contextlib.suppress(KeyboardInterrupt):
            points = with_handler(listen, partial(signal.raise_signal, signal.SIGINT), at)
            assert points < at, "Ctrl-C was lost"


def test_ctrl_c_at_any_point_of_binding_raises_and_does_not_hang():
    """In a process of its own, since a listener that is half made keeps its descriptors."""
    code = f"import {__name__} as test; test.interrupt_each_point()"
    root = Path(__file__).parents[2]
    assert subprocess.run([sys.executable, "-c", code], cwd=root, timeout=60).returncode == 0
