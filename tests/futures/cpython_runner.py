"""Runs CPython's tests of the process pool on ours. Its `test` package is in the current folder."""

import concurrent.futures
import inspect
import os
import re
import sys
import unittest

from zmqdist.futures import ProcessPoolExecutor

PRIVATE = re.compile(r"\b(executor|e|process)\._[a-zA-Z]")
LEAST_TESTS = 100


def uses_public_names(test):
    return not PRIVATE.search(inspect.getsource(getattr(test, test.id().rpartition(".")[2])))


def main():
    sys.path.insert(0, os.getcwd())
    concurrent.futures.ProcessPoolExecutor = ProcessPoolExecutor
    from test import test_concurrent_futures as suite

    run_script = suite.assert_python_ok

    def run_script_on_ours(flag, script):
        script = script.replace("from concurrent.futures import", "from zmqdist.futures import")
        return run_script(flag, f"import sys; sys.path.insert(0, {os.getcwd()!r})\n{script}")

    suite.assert_python_ok = run_script_on_ours
    groups = unittest.defaultTestLoader.loadTestsFromModule(suite)
    tests = [test for group in groups for test in group if "ProcessPool" in type(test).__name__]
    chosen = list(filter(uses_public_names, tests))
    print(f"{len(chosen)} of {len(tests)} tests use only public names")
    result = unittest.TextTestRunner().run(unittest.TestSuite(chosen))
    sys.exit(not result.wasSuccessful() or result.testsRun < LEAST_TESTS)


if __name__ == "__main__":
    main()
