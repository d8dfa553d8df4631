"""Runs a script that checks its own ranks, since only a script has a `__main__` of its own."""

import textwrap

_CHECKS = """
import contextlib, dataclasses, enum, functools, gc, importlib, inspect, itertools, types, typing
import weakref

def refused(call, *words):
    try:
        call()
    except (TypeError, ValueError, dist.ProcessFailedError) as error:
        assert all(word in str(error) for word in words), error
    else:
        raise AssertionError("nothing was raised")

def run(function, *args):
    return ranks.run(function, *args)[0]
"""


def passes(box, text, *before, **options):
    script = box.write(_CHECKS + textwrap.dedent(text), zmqdist=True)
    result = box.python(*before, script, **options)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    return result.stdout
