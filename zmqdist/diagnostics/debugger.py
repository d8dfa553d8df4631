"""pdb in any rank. Only rank 0 has the launcher's standard input, so the others borrow it."""

from __future__ import annotations

import contextlib
import fcntl
import os
import pdb
import sys
from collections.abc import Callable, Iterator
from typing import Any


class Debugger(pdb.Pdb):
    """`on_resume` is called once, when the user first lets the program go on."""

    def __init__(self, on_resume: Callable[[], object] = lambda: None) -> None:
        super().__init__(nosigint=True)
        self._on_resume = on_resume

    def interaction(self, *arguments: Any, **keywords: Any) -> None:
        with _launchers_input():
            super().interaction(*arguments, **keywords)
        on_resume, self._on_resume = self._on_resume, lambda: None
        if not self.quitting:
            on_resume()


@contextlib.contextmanager
def _launchers_input() -> Iterator[None]:
    """Ranks that stop at the same time take turns, by locking the terminal."""
    with contextlib.ExitStack() as stack:
        if os.path.samestat(os.fstat(0), os.stat(os.devnull)):
            path = f"/proc/{os.getppid()}/fd/0"
            is_terminal = os.readlink(path).startswith(("/dev/pts/", "/dev/tty"))
            borrowed = os.open(path, os.O_NOCTTY | (os.O_RDWR if is_terminal else os.O_RDONLY))
            own = os.dup(0)
            stack.callback(os.close, own)
            stack.callback(os.dup2, own, 0)
            os.dup2(borrowed, 0)
            os.close(borrowed)
        if os.path.samestat(os.fstat(0), os.stat(os.devnull)):
            raise RuntimeError("a breakpoint needs input, but the job was started without any")
        with contextlib.suppress(OSError):  # only what is open for writing can be locked
            fcntl.lockf(0, fcntl.LOCK_EX)
            stack.callback(fcntl.lockf, 0, fcntl.LOCK_UN)
        yield
        sys.stdout.flush()
