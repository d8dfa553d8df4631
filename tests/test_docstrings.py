"""Every public name has a docstring that stands alone, and the examples in them run."""

import doctest
import importlib
import importlib.util
import inspect
import re

import numpy as np
import pytest

import shm
import zmqdist as dist
from tests.jobs import on_ranks
from tests.test_docs import documented_names
from zmqdist import rpc

NEED_TORCH = ("zmqdist.autograd", "zmqdist.optim")


def public_objects():
    """Each function, class, method and property once, under the first name that leads to it."""
    found = {id(rpc.functions.async_execution): ("async_execution", rpc.functions.async_execution)}
    for module, names in (each.values for each in documented_names()):
        if module in NEED_TORCH and not importlib.util.find_spec("torch"):
            continue
        for name in sorted(names):
            value = getattr(importlib.import_module(module), name)
            if callable(value) and value.__module__.startswith(("shm", "zmqdist")):
                found.setdefault(id(value), (f"{module}.{name}", value))
            for base in value.__mro__ if inspect.isclass(value) else ():
                ours = base.__module__.startswith(("shm", "zmqdist"))
                for attribute, member in vars(base).items() if ours else ():
                    member = getattr(member, "__func__", member)
                    is_code = callable(member) or isinstance(member, property)
                    if is_code and not attribute.startswith("_"):
                        found.setdefault(id(member), (f"{base.__name__}.{attribute}", member))
    return dict(found.values())


PUBLIC = public_objects()
EXAMPLES = {name: value.__doc__ for name, value in PUBLIC.items() if ">>>" in (value.__doc__ or "")}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_names_every_parameter(name):
    value = PUBLIC[name]
    assert value.__doc__ and not value.__doc__.startswith("The same")
    own_constructor = vars(value).get("__init__") if inspect.isclass(value) else None
    if name.endswith("MultiProcessTestCase"):  # the test runner constructs it
        return
    if inspect.isroutine(function := own_constructor or value):
        parameters = set(inspect.signature(function).parameters) - {"self", "cls"}
        assert {p for p in parameters if not re.search(rf"\b{p}\b", value.__doc__)} == set()


def run_example(name, text):
    """On each of two ranks, with whatever the example does not start for itself."""
    namespace = {"__name__": "example", "np": np, "dist": dist, "rpc": rpc, "shm": shm}
    if "torch" in text.partition(">>>")[2]:
        namespace |= {"torch": importlib.import_module("torch"), "autograd": dist.autograd}
    example = doctest.DocTestParser().get_doctest(text, namespace, name, None, None)
    source = "".join(each.source for each in example.examples)
    if "init_process_group(" in source:
        dist.destroy_process_group()
    needs_rpc = "rpc." in source and "init_rpc(" not in source
    if needs_rpc:
        rpc.init_rpc(f"worker{dist.get_rank()}")
    report = []
    if not re.search(r"dist.(launch|start)\(", source) or dist.get_rank() == 0:
        doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    if needs_rpc:
        rpc.shutdown()
    return "".join(report)


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs_and_prints_what_it_shows(name):
    if "torch" in EXAMPLES[name].partition(">>>")[2]:
        pytest.importorskip("torch")
    assert on_ranks(2, run_example, name, inspect.cleandoc(EXAMPLES[name])) == ["", ""]


def test_an_example_that_shows_something_else_fails():
    assert all("Got:" in report for report in on_ranks(2, run_example, "wrong", ">>> 1\n2"))
