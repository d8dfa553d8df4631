"""Runs PyTorch's RPC suites from the installed wheel, as if only their imports had been changed.

    python -m tests.torch_suites.rpc_runner [--torch] [--any-wording] SUITE [TEST ...]

It prints one line of JSON for each test. Each test gets new ranks, forked from this process.
"""

import argparse
import gc
import importlib
import json
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from unittest import mock

import torch
import torch.distributed.autograd
import torch.distributed.optim
import torch.distributed.rpc
from torch.testing._internal import common_utils, dist_utils

import zmqdist.autograd
import zmqdist.optim
import zmqdist.rpc
from tests.torch_suites.rpc_selection import reason_to_leave_out

MODULES = {
    "RpcTest": "rpc.rpc_test",
    "DistAutogradTest": "rpc.dist_autograd_test",
    "DistOptimizerTest": "rpc.dist_optimizer_test",
    "TensorPipeAgentRpcTest": "rpc.rpc_test",
    "TensorPipeAgentDistAutogradTest": "rpc.dist_autograd_test",
    "DdpUnderDistAutogradTest": "ddp_under_dist_autograd_test",
    "DdpComparisonTest": "ddp_under_dist_autograd_test",
    "ParameterServerTest": "rpc.examples.parameter_server_test",
    "ReinforcementLearningRpcTest": "rpc.examples.reinforcement_learning_rpc_test",
}
SECONDS = 90


def import_suite(name, ours):
    path = f"torch.testing._internal.distributed.{MODULES[name]}"
    if not ours:
        return getattr(importlib.import_module(path), name)
    theirs = torch.distributed
    # The names are replaced after the import, because it compiles TorchScript with torch's RRef.
    # Only a decorator and a base class must be ours during it.
    early = {name: getattr(zmqdist.rpc, name) for name in ("functions", "RpcBackendOptions")}
    with mock.patch.multiple(theirs.rpc, **early):
        module = importlib.import_module(path)
    zmqdist.rpc.api._wait_all_workers = zmqdist.sync_rpc
    zmqdist.autograd._retrieve_context = zmqdist.autograd.get_gradients
    replacements = {
        id(theirs.rpc): zmqdist.rpc,
        id(theirs.autograd): zmqdist.autograd,
        id(theirs.optim.DistributedOptimizer): zmqdist.optim.DistributedOptimizer,
    }
    for public in set(zmqdist.rpc.__all__) & set(vars(theirs.rpc)):
        replacements[id(getattr(theirs.rpc, public))] = getattr(zmqdist.rpc, public)
    for namespace in (vars(module), vars(dist_utils)):
        namespace.update({k: replacements.get(id(value), value) for k, value in namespace.items()})
    return getattr(module, name)


class Fixture(common_utils.TestCase):
    """What the suites leave to each implementation of RPC."""

    rpc = zmqdist.rpc
    any_wording = False

    @property
    def rpc_backend(self):
        return self.rpc.BackendType.TENSORPIPE

    @property
    def rpc_backend_options(self):
        return self.rpc.TensorPipeRpcBackendOptions(
            init_method=self.init_method, _transports=["shm", "uv"]
        )

    def get_shutdown_error_regex(self):
        return "has (died|shut down)" if self.rpc is zmqdist.rpc else ""

    def get_timeout_error_regex(self):
        return "timed out after" if self.rpc is zmqdist.rpc else "ran for more than"

    def assertRaisesRegex(self, kind, pattern, *args, **kwargs):
        return super().assertRaisesRegex(kind, "" if self.any_wording else pattern, *args, **kwargs)


def keep_gloo_groups():
    """Freeing a gloo group just after DDP's backward can deadlock in torch, even without RPC."""
    destroy, kept = torch.distributed.destroy_process_group, []

    def destroy_but_keep(group=None):
        kept.append(group or torch.distributed.group.WORLD)
        destroy(group)

    torch.distributed.destroy_process_group = destroy_but_keep


def run_rank(case, test, rank, folder):
    with open(f"{folder}/{rank}.log", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    case.rank, case.file_name = rank, f"{folder}/store"
    try:
        getattr(case, test)()
    except Exception:
        traceback.print_exc()
        sys.exit(1)


def run_test(case, test):
    """None if every rank passes, or else the end of the output of the first that did not."""
    deadline = time.monotonic() + SECONDS
    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork")
        ranks = [
            fork.Process(target=run_rank, args=(case, test, rank, folder))
            for rank in range(case.world_size)
        ]
        for process in ranks:
            process.start()
        running = {process.sentinel: rank for rank, process in enumerate(ranks)}
        try:
            while running:
                ended = wait(running, deadline - time.monotonic())
                if not ended:
                    return f"ranks {sorted(running.values())} did not end within {SECONDS} s"
                rank = running.pop(ended[0])
                ranks[rank].join()
                if code := ranks[rank].exitcode:
                    with open(f"{folder}/{rank}.log") as log:
                        return f"rank {rank} exited with {code}:\n{log.read()[-3000:]}"
        finally:
            for process in ranks:
                process.kill()
                process.join()
    return None


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--torch", action="store_true", help="run torch's own RPC instead")
    parser.add_argument("--any-wording", action="store_true", help="check only errors' classes")
    parser.add_argument("suite", choices=MODULES)
    parser.add_argument("tests", nargs="*")
    options = parser.parse_args()
    common_utils.PRINT_REPRO_ON_FAILURE = False
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TP_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    keep_gloo_groups()
    suite = import_suite(options.suite, ours=not options.torch)
    Fixture.rpc = torch.distributed.rpc if options.torch else zmqdist.rpc
    Fixture.any_wording = options.any_wording
    kind = type(suite.__name__, (Fixture, suite), {})
    gc.freeze()
    for test in options.tests or [name for name in dir(suite) if name.startswith("test_")]:
        start, left_out = time.monotonic(), reason_to_leave_out(suite, test)
        failure = None if left_out else run_test(kind(test), test)
        seconds = round(time.monotonic() - start, 1)
        outcome = {"test": test, "left_out": left_out, "failure": failure, "seconds": seconds}
        print(json.dumps(outcome), flush=True)


if __name__ == "__main__":
    main()
