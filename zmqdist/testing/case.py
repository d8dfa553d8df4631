"""The parent's side of a test: start the ranks, wait for them, and report the result."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import os
import signal
import tempfile
import types
import unittest
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

from zmqdist.base import clock
from zmqdist.base.units import Timeout, to_seconds
from zmqdist.launcher import stacks
from zmqdist.launcher.functions import started
from zmqdist.launcher.job import Job
from zmqdist.launcher.rank import Failure, Rank
from zmqdist.launcher.task import Mode, Task
from zmqdist.serialization import frame
from zmqdist.testing import inside
from zmqdist.testing.compare import difference

_STACK_SECONDS = 2.0  # for the ranks that hang to write their stacks


class MultiProcessTestCase(unittest.TestCase):
    """Runs each test once in every rank, under unittest or pytest::

        class SumTest(MultiProcessTestCase):
            def setUp(self):
                super().setUp()
                self._spawn_processes()

            def test_sum(self):
                dist.init_process_group(
                    init_method=self.init_method, rank=self.rank, world_size=self.world_size
                )
                array = np.array([self.rank])
                dist.all_reduce(array)
                self.assertEqual(array, [6])

    Ranks are new interpreters, and run neither `setUp` nor `tearDown`. In a test that is listed in
    `skip_return_code_checks` they may end in any way but an exception.
    """

    MAIN_PROCESS_RANK = -1
    TEST_ERROR_EXIT_CODE = 10

    def __init__(self, methodName: str = "runTest") -> None:
        super().__init__(methodName)
        self.rank = self.MAIN_PROCESS_RANK
        self.processes: list[RankProcess] = []
        self.skip_return_code_checks: list[Any] = list(getattr(self, "skip_return_code_checks", ()))
        self.__method = methodName
        self.__job: Job | None = None
        for name in {methodName, *(name for name in dir(type(self)) if name.startswith("test"))}:
            if callable(test := getattr(type(self), name, None)):
                setattr(self, name, types.MethodType(self.__in_ranks(test), self))

    @property
    def world_size(self) -> int:
        """The number of ranks, which is 4 unless a subclass overrides it."""
        return 4

    @functools.cached_property
    def file_name(self) -> str:
        """An empty temporary file, the same in every rank, for a `FileStore`."""
        folder = tempfile.TemporaryDirectory(prefix="zmqdist-test-")
        self.addCleanup(folder.cleanup)
        for cached in ("file_name", "init_method"):
            self.addCleanup(vars(self).pop, cached, None)  # a runner may run this test again
        path = Path(folder.name, "store")
        path.touch(0o600)
        return str(path)

    @property
    def file(self) -> types.SimpleNamespace:
        """An object whose `name` is `file_name`, as in torch's older test cases."""
        return types.SimpleNamespace(name=self.file_name)

    @functools.cached_property
    def init_method(self) -> str:
        """A `file://` URL for `file_name`, to pass to `init_process_group`."""
        return f"file://{quote(os.fsencode(self.file_name))}"

    def get_timeout(self, test_id: str) -> Timeout:
        """Say how long the ranks of a test may run. Override this to change the limit.

        Args:
            test_id: The test's `id()`.

        Returns:
            Seconds or a `timedelta`; 300 seconds unless overridden.
        """
        return 300

    def assertEqual(self, a: Any, b: Any, prec: Any = None, msg: Any = None) -> None:  # type: ignore[override]
        """Fail unless two values are equal, looking into lists, tuples and dicts. NaN equals NaN.

        Args:
            a: A value, which may be or contain arrays and tensors.
            b: The value to compare it with.
            prec: How much numbers may differ. If None, floats may differ by 1e-5.
            msg: Text to add to the failure.
        """
        prec, msg = (None, prec) if isinstance(prec, str) else (prec, msg)
        if problem := difference(a, b, prec):
            self.__fail(problem, msg)

    def assertNotEqual(self, a: Any, b: Any, prec: Any = None, msg: Any = None) -> None:  # type: ignore[override]
        """Fail if `assertEqual` would pass with the same arguments.

        Args:
            a: A value, which may be or contain arrays and tensors.
            b: The value to compare it with.
            prec: How much numbers may differ. If None, floats may differ by 1e-5.
            msg: Text to add to the failure.
        """
        prec, msg = (None, prec) if isinstance(prec, str) else (prec, msg)
        if not difference(a, b, prec):
            self.__fail(f"{a!r} == {b!r}", msg)

    def __fail(self, problem: str, msg: Any) -> None:
        self.fail(f"{problem} : {msg}" if self.longMessage and msg is not None else msg or problem)

    def _spawn_processes(self) -> None:
        """Start the ranks. Call it in `setUp`."""
        if self.rank != self.MAIN_PROCESS_RANK or inside.LOADING in os.environ:
            raise RuntimeError("a rank cannot start ranks; call _spawn_processes() only in setUp")
        if self.__job:
            raise RuntimeError("_spawn_processes() has been called for this test already")
        case = inside.address_of(type(self))
        arguments = (case, self.__method, self.file_name)
        stack = contextlib.ExitStack()
        self.addCleanup(stack.close)
        job = self.__job = stack.enter_context(
            started(
                Task(inside.run_test, arguments),
                Mode.SPAWN,
                self.world_size,
                tolerates=self.__tolerates,
                error_code=self.TEST_ERROR_EXIT_CODE,
            )
        )
        stack.callback(setattr, self, "_MultiProcessTestCase__job", None)
        self.processes = [RankProcess(job, rank) for rank in job.ranks]

    @staticmethod
    def __in_ranks(test: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(test)
        def run(self: MultiProcessTestCase, *args: Any, **kwargs: Any) -> Any:
            if self.rank == self.MAIN_PROCESS_RANK:
                return self.__judge()
            result = test(self, *args, **kwargs)
            if inspect.iscoroutine(result) or inspect.isgenerator(result):
                result.close()
                raise TypeError("a test cannot be async or a generator: its body would never run")
            return result

        return run

    def __tolerates(self, failure: Failure) -> bool:
        def original(test: Any) -> Any:
            return inspect.unwrap(getattr(test, "__func__", test))

        this = original(getattr(type(self), self.__method))
        listed = any(original(test) is this for test in self.skip_return_code_checks)
        return listed and failure.exitcode != self.TEST_ERROR_EXIT_CODE

    def __judge(self) -> None:
        __tracebackhide__ = True
        job = self.__job
        if not job:
            self.fail("no ranks were started; call self._spawn_processes() in setUp")
        seconds = to_seconds(self.get_timeout(self.id()))
        late = job.wait(seconds)
        failures = [failure for failure in job.failures() if not self.__tolerates(failure)]
        places = stacks.ask(late, stacks.ALL_THREADS, _STACK_SECONDS)
        hangs = [
            f"rank {rank.number} timed out: it was still running after {seconds:g} s, at\n\n"
            + (places.get(rank) or "(no stack could be had)")
            for rank in late
        ]
        job.end(signal.SIGKILL)
        job.wait()

        results = [frame.load(rank.result) for rank in job.ranks if rank.result]
        skips = [reason for reason in results if reason is not None]
        causes = [failure for failure in failures if not failure.secondary]
        shown = causes if causes or skips else failures
        if problems := [*(str(failure.error()) for failure in shown), *hangs]:
            self.fail("\n\n".join(problems))
        if skips:
            self.skipTest(skips[0])


class RankProcess:
    """One of `processes`, with the names that `multiprocessing.Process` has."""

    def __init__(self, job: Job, rank: Rank) -> None:
        self._job, self._rank = job, rank
        self.pid = rank.process.pid
        self.name = f"rank {rank.number}"

    @property
    def exitcode(self) -> int | None:
        self._rank.poll()
        return self._rank.process.returncode

    def is_alive(self) -> bool:
        return self.exitcode is None

    def join(self, timeout: float | None = None) -> None:
        deadline = clock.monotonic() + (math.inf if timeout is None else timeout)
        while self.is_alive() and clock.monotonic() < deadline:
            self._job.wait(0.02)

    def terminate(self) -> None:
        self._rank.send_signal(signal.SIGTERM, ending=False)

    def kill(self) -> None:
        self._rank.send_signal(signal.SIGKILL, ending=False)
