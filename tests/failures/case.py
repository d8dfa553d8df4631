"""What the tests with dying and stopping ranks have in common."""

import contextlib
import os
import resource
import signal
import sys
import time
import warnings
from pathlib import Path

import zmqdist as dist
from tests.jobs import options_for
from tests.polling import eventually
from zmqdist.testing import MultiProcessTestCase

PROMPTLY = 2.0  # tells a noticed death from a timeout on a busy machine; bench/ has the real time


def abort():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.abort()


def kill_self():
    os.kill(os.getpid(), signal.SIGKILL)


WAYS_OUT = {
    "exit_0": lambda: sys.exit(0),
    "exit_1": lambda: sys.exit(1),
    "abort": abort,
    "sigterm": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "sigkill": kill_self,
}


def for_each(values):
    """Turns `def test_x(self, value)` into one test for each value."""

    class Tests:
        def __init__(self, test):
            self.test = test

        def __set_name__(self, owner, name):
            delattr(owner, name)
            for value in values:
                setattr(owner, f"{name}_{value}", self.bound_to(value))

        def bound_to(self, value):
            return lambda case: self.test(case, value)

    return Tests


class FailureCase(MultiProcessTestCase):
    """Ranks may end in any way, but one that is meant to survive must get to the test's end."""

    def setUp(self):
        self.skip_return_code_checks.append(getattr(self, self._testMethodName))
        self._spawn_processes()

    def tearDown(self):
        unexpected = {
            rank: process.exitcode
            for rank, process in enumerate(self.processes)
            if process.exitcode and not self.sign(f"doomed-{rank}").exists()
        }
        assert not unexpected

    def get_timeout(self, test_id):
        return 60

    def join(self, transport=None, timeout=30, **where):
        warnings.simplefilter("error")
        dist.init_process_group(pg_options=options_for(transport, timeout), **where)

    def subgroup(self, ranks=None, transport=None, timeout=30):
        return dist.new_group(ranks, pg_options=options_for(transport, timeout))

    def sign(self, name):
        return Path(f"{self.file_name}-{name}")

    def announce(self, name):
        draft = self.sign(f"draft-{self.rank}")
        draft.write_text(f"{time.monotonic()} {os.getpid()}")
        draft.rename(self.sign(name))

    def await_sign(self, name):
        """When it was put up, and by which process."""
        eventually(self.sign(name).exists)
        moment, pid = self.sign(name).read_text().split()
        return float(moment), int(pid)

    def meet(self, name, ranks):
        """A barrier that does not depend on the code under test."""
        self.announce(f"{name}-{self.rank}")
        for rank in ranks:
            self.await_sign(f"{name}-{rank}")

    def leave(self, way=kill_self):
        self.announce(f"doomed-{self.rank}")
        way()

    @contextlib.contextmanager
    def blames(self, *ranks, error=dist.PeerFailedError, match=""):
        start = time.monotonic()
        with self.assertRaisesRegex(error, match or ".") as caught:
            yield
        end = time.monotonic()
        self.assertEqual(caught.exception.ranks, list(ranks), str(caught.exception))
        if error is dist.PeerFailedError:
            left = max(self.await_sign(f"doomed-{rank}")[0] for rank in ranks)
            self.assertLess(end - max(start, left), PROMPTLY)
