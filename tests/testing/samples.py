"""Tests for the harness to judge, many of them wrong on purpose. No runner collects this file."""

import functools
import os
import signal
import sys
import threading
import time
import unittest
from unittest import mock

from tests.polling import eventually
from zmqdist.testing import MultiProcessTestCase


def with_answer(test):
    @functools.wraps(test)
    def wrapper(self):
        return test(self, 42)

    return wrapper


def anonymous(test):
    return lambda self: test(self)


def wait_for_ever():
    time.sleep(1000)


class Inherited:
    def test_inherited_failure(self):
        assert self.rank != 1, "from the mixin"


class Samples(Inherited, MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self.only_in_parent = True
        self._spawn_processes()
        self.skip_return_code_checks = [
            self.test_excused_deaths,
            self.test_excused_assertion.__wrapped__,
            self.test_excused_code_10,
            self.test_excused_hang,
        ]

    def get_timeout(self, test_id):
        if "hang" not in test_id:
            return 60
        eventually(lambda: os.path.getsize(self.file_name) == 2)  # both ranks are in the test
        return 0.3

    @with_answer
    @mock.patch.dict(os.environ, PATCHED="yes")
    def test_decorated(self, answer):
        assert (answer, os.environ["PATCHED"]) == (42, "yes")
        assert not hasattr(self, "only_in_parent")
        threading.Thread(target=wait_for_ever, daemon=True).start()
        print(f"ran {self.rank} {self.file.name} {self.init_method}")

    @anonymous
    def test_excused_deaths(self):
        if self.rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(1.3)  # longer than a failed job's ranks are given
        sys.exit(3)

    @with_answer
    def test_excused_assertion(self, answer):
        if self.rank == 0:
            sys.exit(3)
        self.assertEqual(answer, 43, "the answer")

    def test_excused_code_10(self):
        os._exit(10 * self.rank)

    def test_excused_hang(self):
        with open(self.file_name, "a") as file:
            file.write("x")
        if self.rank == 0:
            os.kill(os.getpid(), signal.SIGSTOP)
        wait_for_ever()

    def test_crash(self):
        if self.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    def test_exit_code(self):
        sys.exit(3 * self.rank)

    def test_error_while_another_waits(self):
        if self.rank == 1:
            raise KeyError("mine")
        wait_for_ever()

    def test_subtest(self):
        with self.subTest("inner"):
            self.assertEqual(self.rank, 0)

    def test_cleanup(self):
        self.addCleanup(self.assertEqual, self.rank, 0)

    async def test_coroutine(self):
        pass

    def test_skip(self):
        if self.rank == 1:
            self.skipTest("not today")

    def test_skip_and_failure(self):
        if self.rank == 0:
            self.skipTest("not today")
        self.fail("still wrong")

    @unittest.expectedFailure
    def test_expected_failure(self):
        self.assertEqual(self.rank, 0)
