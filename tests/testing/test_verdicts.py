"""The harness passes what it should, and fails what it should."""

import os
import re
import unittest

import numpy as np
import pytest

import zmqdist as dist
from tests.failures.sandbox import all_gone
from tests.testing import samples
from zmqdist import testing


def run(case):
    result = case.run(unittest.TestResult())
    assert not result.errors, result.errors[0][1]
    assert all_gone(process.pid for process in case.processes)
    return result


def test_a_decorated_test_runs_once_in_each_rank_and_leaves_nothing(box, capfd):
    case = samples.Samples("test_decorated")
    assert run(case).wasSuccessful()
    first, second = (line.split()[2:] for line in sorted(capfd.readouterr().out.splitlines()))
    path = first[1]
    assert [first, second] == [["0", path, f"file://{path}"], ["1", path, f"file://{path}"]]
    assert (case.rank, [process.exitcode for process in case.processes]) == (-1, [0, 0])
    assert not os.path.exists(os.path.dirname(path))
    assert box.leftovers() == []


def test_a_listed_test_may_end_with_any_code_or_signal():
    case = samples.Samples("test_excused_deaths")
    assert run(case).wasSuccessful()
    assert [process.exitcode for process in case.processes] == [-9, 3]


@pytest.mark.parametrize(
    ("name", "message", "code"),
    [
        ("excused_assertion", "rank 1 failed.*test_excused_assertion.*42 != 43 : the answer", 10),
        ("excused_code_10", "rank 1 exited with code 10", 10),
        ("excused_hang", "rank 0 timed out.*excused_hang.*rank 1 timed out.*wait_for_ever", -9),
        ("crash", "rank 1 was killed by SIGKILL", -9),
        ("exit_code", "rank 1 exited with code 3", 3),
        ("error_while_another_waits", "rank 1 failed.*KeyError: 'mine'", 10),
        ("inherited_failure", "rank 1 failed.*from the mixin", 10),
        ("subtest", "rank 1 failed.*1 != 0", 10),
        ("cleanup", "rank 1 failed.*1 != 0", 10),
        ("coroutine", "its body would never run", 10),
        ("skip_and_failure", "rank 1 failed.*still wrong", 10),
    ],
)
def test_the_parent_fails_with_the_reason(name, message, code):
    case = samples.Samples(f"test_{name}")
    ((_, text),) = run(case).failures
    assert re.search(message, text, re.DOTALL), text
    assert case.processes[1].exitcode == code


def test_skips_and_expected_failures_reach_the_runner():
    assert [reason for _, reason in run(samples.Samples("test_skip")).skipped] == ["not today"]
    assert len(run(samples.Samples("test_expected_failure")).expectedFailures) == 1


def test_a_test_that_starts_no_ranks_fails():
    class Forgetful(testing.MultiProcessTestCase):
        def test_nothing(self):
            pass

    assert "_spawn_processes" in run(Forgetful("test_nothing")).failures[0][1]


def test_a_local_class_runs_on_four_ranks_and_only_the_first_cause_is_shown():
    class Local(testing.MultiProcessTestCase):
        def setUp(self):
            self._spawn_processes()

        def test_sum(self):
            dist.init_process_group("gloo", self.init_method, 30, self.world_size, self.rank)
            array = np.array([self.rank])
            dist.all_reduce(array)
            self.assertEqual(array, [7 if self.rank == 2 else 6])
            dist.barrier()

    ((_, text),) = run(Local("test_sum")).failures
    assert re.findall(r"rank \d failed", text) == ["rank 2 failed"]
    assert "6 != 7" in text


def test_the_parent_can_end_and_join_a_rank():
    class Local(testing.MultiProcessTestCase):
        world_size = 1

        def setUp(self):
            self._spawn_processes()
            (process,) = self.processes
            process.join(0.05)
            assert process.is_alive()
            process.terminate()
            process.join()

        def test_wait(self):
            samples.wait_for_ever()

    assert "rank 0 was killed by SIGTERM" in run(Local("test_wait")).failures[0][1]
