"""Which tests of PyTorch's RPC suites apply to another implementation.

The choice is made from a test's source alone, and never from its outcome. The source includes that
of every helper in the same suite that the test names, at any depth.
"""

import ast
import functools
import inspect
import re
import sys

# Private functions that some tests use on the way to checking public behaviour. zmqdist has the
# first, and rpc_runner.py supplies the other two.
ALLOWED = {"rpc._set_rpc_timeout", "rpc.api._wait_all_workers", "dist_autograd._retrieve_context"}
REASONS = {
    "profiler": r"profil|record_function",
    "TorchScript": r"\btorch\.jit\.",
    "CUDA": r"\bskip_if_lt_x_gpu",
    "internals": (
        r"^(rpc|api|dist_autograd|torch\.distributed\.(rpc|autograd))(\.\w+)*\._"
        r"|\.(_get_type|_get_future|_send_functions|_recv_functions)$|^rpc\.(backend_registry|internal)\."
        r"|^(_get_debug_info|_rref_context_get_debug_info|_wait_all|_use_rpc_pickler"
        r"|_internal_rpc_pickler|PythonUDF)$"
    ),
}


def reason_to_leave_out(suite, test):
    """One of `REASONS`, "skipped" if torch itself skips the test here, or else None."""
    names = _names_reached(suite, test) - ALLOWED
    for reason, pattern in REASONS.items():
        if any(re.search(pattern, name) for name in names):
            return reason
    return "skipped" if getattr(getattr(suite, test), "__unittest_skip__", False) else None


def _names_reached(suite, test):
    definitions = _definitions(suite)
    names, unread = {test}, [test]
    while unread:
        for definition in definitions.get(unread.pop().rpartition(".")[2], ()):
            nodes = ast.walk(definition)
            found = {ast.unparse(n) for n in nodes if isinstance(n, ast.Name | ast.Attribute)}
            unread += found - names
            names |= found
    return names


@functools.cache
def _definitions(suite):
    """The functions of the suite's module and of `dist_utils`, and its methods, by name."""
    definitions, classes = {}, {kind.__name__ for kind in suite.__mro__}
    for module in (suite.__module__, "torch.testing._internal.dist_utils"):
        for node in ast.parse(inspect.getsource(sys.modules[module])).body:
            is_suite = isinstance(node, ast.ClassDef) and node.name in classes
            for each in node.body if is_suite else [node]:
                if isinstance(each, ast.FunctionDef) and each.name != "dist_init":
                    definitions.setdefault(each.name, []).append(each)
    return definitions
