"""The ranks' side of a test: find its class, and run one method."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import logging
import os
import sys
import types
import unittest
from typing import Any, NamedTuple

LOADING = "_ZMQDIST_LOADING_TEST"  # set while a rank imports the test's module
_SCRIPT = "__mp_main__"  # multiprocessing's name for a script that a child runs again
_log = logging.getLogger("zmqdist.testing")


class Address(NamedTuple):
    """Where another process finds a class."""

    module: str
    path: str
    name: str

    def load(self) -> Any:
        os.environ[LOADING] = "1"
        try:
            found: Any = self._module()
        except SystemExit:
            raise RuntimeError(
                f"{self.path} exits when it is imported; "
                "call unittest.main() under `if __name__ == '__main__':`"
            ) from None
        finally:
            del os.environ[LOADING]
        for part in self.name.split("."):
            found = getattr(found, part)
        return found

    def _module(self) -> types.ModuleType:
        if self.module != _SCRIPT and _origin(self.module) == os.path.realpath(self.path):
            return importlib.import_module(self.module)
        # A script, or a module that the test runner loaded by its path.
        package = self.module
        while (package := package.rpartition(".")[0]) and not _spec(package):
            sys.modules[package] = types.ModuleType(package)  # pickle imports a name's every part
        loader = importlib.machinery.SourceFileLoader(self.module, self.path)
        spec = importlib.util.spec_from_loader(self.module, loader)
        assert spec
        module = sys.modules[self.module] = importlib.util.module_from_spec(spec)
        if self.module == _SCRIPT:
            module.__spec__ = None
            sys.modules["__main__"] = module
        loader.exec_module(module)
        return module


def _spec(module: str) -> importlib.machinery.ModuleSpec | None:
    try:
        return importlib.util.find_spec(module)
    except (ImportError, ValueError):
        return None


def _origin(module: str) -> str | None:
    spec = _spec(module)
    return os.path.realpath(spec.origin) if spec and spec.origin else None


def address_of(case: type) -> Address | type:
    """The class itself, to be pickled by value, if no import leads to it."""
    module = sys.modules.get(case.__module__)
    path = getattr(module, "__file__", None)
    found: object = module
    for part in case.__qualname__.split("."):
        found = getattr(found, part, None)
    if found is not case or not path or not os.path.isfile(path):
        return case
    name = case.__module__
    if name == "__main__":
        name = getattr(getattr(module, "__spec__", None), "name", _SCRIPT)
    return Address(name, os.path.abspath(path), case.__qualname__)


def run_test(rank: int, case: Address | type, method: str, file_name: str) -> str | None:
    """Returns the reason if the test was skipped."""
    try:
        test = (case.load() if isinstance(case, Address) else case)(method)
        test.rank, test.file_name = rank, file_name
        test.setUp = test.tearDown = lambda: None
        test.debug()  # the method and its cleanups, with their exceptions let through
    except SystemExit:
        raise
    except BaseException as error:
        if isinstance(error, unittest.SkipTest) or type(error).__name__ == "Skipped":  # pytest's
            return str(error)
        _log.exception("%s failed on rank %d", method, rank)
        raise
    return None
