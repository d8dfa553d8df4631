"""PyTorch's own suites for RPC, autograd and the optimizer, run on zmqdist.

rpc_selection.py picks the tests, and rpc_runner.py runs them. Each must pass unless it is listed
here, and each that is listed must fail. To see one's output:

    python -m tests.torch_suites.rpc_runner RpcTest test_worker_id
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.torch_suites, pytest.mark.timeout(1200)]

# These ask for the words of torch's error messages. They must pass when only the class is checked.
WORDING = {
    "RpcTest": [
        "async_function_wrong_return_type",
        "async_function_wrong_return_type_async",
        "async_function_wrong_return_type_remote",
        "callback_none",
        "function_not_on_callee",
        "local_value_not_on_owner",
        "mark_future_twice",
        "owner_rref_backward",
        "pg_init_no_rpc_init",
        "rref_py_pickle_not_supported",
        "use_rref_after_shutdown",
        "user_rref_backward",
        "worker_id",
    ],
    "DistAutogradTest": [
        "backward_autograd_engine_error",
        "backward_without_context",
        "nested_context",
    ],
}
NO_DYNAMIC_GROUPS = "the workers are fixed at init_rpc, so it needs their number"
DIFFERENCES = {
    "RpcTest": {
        "cannot_infer_backend_from_options": "any subclass of the options is accepted",
        "custom_exception_throw_during_reconstruction": "the exception keeps its class",
        "non_cont_tensors": "a slice arrives without its gaps",
        "py_raise_in_user_func": "the callee does not print a handler's exception",
        "rref_str": "an RRef prints differently",
        "wait_all_exit_early_python": "torch's wait_all raises early only for a plain RuntimeError",
        "wrong_types": "a backend may be given by its name",
    },
    "DistAutogradTest": {
        "backward_invalid_args": "a leaf may be a root",
        "backward_unused_send_function": "an RPC whose result is unused does not hang backward",
        "no_grad_copy": "of two leaves that get the same gradient, one keeps it without a copy",
    },
    "TensorPipeAgentRpcTest": {
        "dynamic_and_static_init_rpc_together": NO_DYNAMIC_GROUPS,
        "dynamic_rpc_existing_rank_can_communicate_with_new_rank": NO_DYNAMIC_GROUPS,
        "dynamic_rpc_init_rpc": NO_DYNAMIC_GROUPS,
        "dynamic_rpc_init_rpc_without_rank": NO_DYNAMIC_GROUPS,
        "dynamic_rpc_new_rank_can_communicated_with_existing_rank": NO_DYNAMIC_GROUPS,
        "mismatched_type_for_options": "any subclass of the options is accepted",
        "op_with_invalid_args": "wrong arguments to a torch function raise its own TypeError",
        "tensorpipe_options_throw_on_timedelta_timeout": "a timeout may be a timedelta",
    },
    "DdpComparisonTest": {
        "ddp_dist_autograd_local_vs_remote": "torch's RemoteModule calls torch's own RPC",
    },
}
# The least number that must pass, so that the selection cannot shrink unnoticed.
PASSING = {
    "RpcTest": 128,
    "DistAutogradTest": 38,
    "DistOptimizerTest": 4,
    "TensorPipeAgentRpcTest": 25,
    "TensorPipeAgentDistAutogradTest": 18,
    "DdpUnderDistAutogradTest": 4,
    "DdpComparisonTest": 3,
    "ParameterServerTest": 1,
    "ReinforcementLearningRpcTest": 1,
}


def failures_by_test(*arguments):
    """For each test that was selected, None or the text of its failure."""
    pytest.importorskip("torch")
    command = [sys.executable, "-m", "tests.torch_suites.rpc_runner", *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    outcomes = [json.loads(line) for line in done.stdout.splitlines()]
    return {o["test"].removeprefix("test_"): o["failure"] for o in outcomes if not o["left_out"]}


@pytest.mark.parametrize("suite", PASSING)
def test_only_the_listed_tests_fail(suite):
    outcomes = failures_by_test(suite)
    failed = {test for test, failure in outcomes.items() if failure}
    listed = {*WORDING.get(suite, ()), *DIFFERENCES.get(suite, ())}
    print(f"{suite}: {len(outcomes) - len(failed)} of {len(outcomes)} pass")
    assert not failed - listed, "\n".join(f"{t}: {outcomes[t]}" for t in failed - listed)
    assert not listed - failed
    assert len(outcomes) - len(failed) >= PASSING[suite]


@pytest.mark.parametrize("suite", WORDING)
def test_those_that_want_torchs_words_get_the_right_class_of_error(suite):
    tests = [f"test_{name}" for name in WORDING[suite]]
    assert failures_by_test("--any-wording", suite, *tests) == dict.fromkeys(WORDING[suite])
