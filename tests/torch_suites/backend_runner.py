"""Runs PyTorch's backend suite from the installed wheel, and writes each test's outcome as JSON.

    python -m tests.torch_suites.backend_runner BACKEND OUTPUT [TEST ...]

The suite reads its settings while it is imported and changes global state, so it has a process of
its own. The ranks are forked from that process, which saves importing torch for each test.
"""

import json
import multiprocessing
import os
import sys
import unittest
from pathlib import Path

RANKS = 3


def load_suite(backend, store_file):
    os.environ.update(BACKEND=backend, WORLD_SIZE=str(RANKS), GLOO_SOCKET_IFNAME="lo")
    os.environ["INIT_METHOD"] = f"file://{store_file}"  # for the test that forms its group again
    from torch.testing._internal import common_distributed

    # The tests of subgroups ask for eight ranks, but three are enough for them.
    common_distributed.skip_if_small_worldsize = lambda test: test
    common_distributed.TIMEOUT_DEFAULT = 60

    from torch.testing._internal.distributed import distributed_test

    # The suite looks for profiler events such as "gloo:send" only from torch's own backends.
    distributed_test.PROFILING_SUPPORTED_BACKENDS.clear()
    distributed_test.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.clear()

    class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            self._start_processes(multiprocessing.get_context("fork").Process)

    return Suite


def run(test):
    test.run(result := unittest.TestResult())
    if problems := result.errors + result.failures:
        return "failed", problems[0][1]
    return ("skipped", result.skipped[0][1]) if result.skipped else ("passed", "")


def main(backend, output, *names):
    suite = load_suite(backend, Path(output).absolute().with_suffix(".store"))
    names = names or unittest.defaultTestLoader.getTestCaseNames(suite)
    Path(output).write_text(json.dumps({name: run(suite(name)) for name in names}, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
