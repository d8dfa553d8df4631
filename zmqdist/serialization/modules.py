"""Lets a process that runs a program's functions import the modules that the program has.

It gets the program's `sys.path`, finds the modules that the program has loaded from elsewhere, and
reloads those that the program has reloaded.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import itertools
import operator
import os
import sys
import types
from collections.abc import Iterable
from importlib.machinery import ModuleSpec
from typing import Any, NamedTuple

from zmqdist.private.cpython import is_being_imported
from zmqdist.serialization import patches
from zmqdist.serialization.definitions import MAIN_MODULES

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_LIBRARY_FOLDERS = ("/site-packages/", "/dist-packages/")
_OUR_PACKAGES = ("shm", "zmqdist")


def attributes_of(module: object) -> dict[str, Any]:
    """Without loading a lazy module. `sys.modules` may hold other things too."""
    if not issubclass(type(module), types.ModuleType):
        return {}
    attributes: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return attributes


def is_library(name: str) -> bool:
    """Whether a loaded module is installed or built in, rather than one of the user's own."""
    file = attributes_of(sys.modules.get(name)).get("__file__")
    return _is_installed(name, file) if isinstance(file, str) else name != "__main__"


@functools.cache
def _is_installed(name: str, file: str) -> bool:
    if name.partition(".")[0] in _OUR_PACKAGES:
        return True
    return file.startswith(_STANDARD_LIBRARY) or any(each in file for each in _LIBRARY_FOLDERS)


def is_users(namespace: dict[str, Any]) -> bool:
    """Whether it is that of one of the user's own modules, which another process can import."""
    name, file = namespace.get("__name__"), namespace.get("__file__")
    if not (type(name) is type(file) is str) or name in MAIN_MODULES or _is_installed(name, file):
        return False
    spec, is_loaded = namespace.get("__spec__"), attributes_of(sys.modules.get(name)) is namespace
    # Importing a module that is starting ranks at this moment would start them again.
    return is_loaded and spec is not None and not is_being_imported(spec)


class Modules(NamedTuple):
    """What the program has, at one moment. It is made anew whenever something has changed."""

    path: list[str]
    files: dict[str, str | list[str]]
    """Each module's file, or the folders of a package that has none."""
    reloads: dict[str, int]
    """How often each module has been loaded again, in the order of the last times."""
    patches: dict[str, int]
    """The same for modules whose code has been changed in place; see patches.py."""


class _SpecSnapshot:
    """Finds that no module has been reloaded, with no Python call for each."""

    def __init__(self, names: list[str]) -> None:
        self._names, self._modules = names, list(map(sys.modules.get, names))
        self._attributes = list(map(attributes_of, self._modules))
        self._specs = [each.get("__spec__") for each in self._attributes]

    def still_holds(self, count: int) -> bool:
        specs = map(dict.get, self._attributes, itertools.repeat("__spec__"))
        return (
            count == len(self._names)
            and all(map(operator.is_, map(sys.modules.get, self._names), self._modules))
            and all(map(operator.is_, specs, self._specs))
        )


class ModuleWatch:
    """The program's side. It watches the user's own modules, and those that tasks mention."""

    def __init__(self) -> None:
        self._modules = Modules([], {}, {}, {})
        self._stamps: dict[str, patches.Stamp] = {}
        self._path: list[str] = []
        self._specs: dict[str, object] = {}
        self._noted: set[str] = set()
        self._count, self._snapshot = 0, _SpecSnapshot([])

    def current(self, mentioned: Iterable[str]) -> Modules:
        if self._path != sys.path:
            self._path = sys.path.copy()
            self._modules = self._modules._replace(path=list(map(os.path.abspath, self._path)))
        if self._count != len(sys.modules):
            self._count = len(sys.modules)
            for name in sys.modules.copy().keys() - self._specs.keys():
                if not is_library(name):
                    self._specs[name] = _spec_of(name)
                    self._stamp(name)
        if not self._noted.issuperset(mentioned):
            self._note(set(mentioned) - self._noted)
        if not self._snapshot.still_holds(len(self._specs)):
            snapshot, specs = _SpecSnapshot(list(self._specs)), self._specs.items()
            if changed := {name for name, spec in specs if _spec_of(name, spec) is not spec}:
                self._note_reloads(changed)
            self._snapshot = snapshot
        if patches.is_possible():
            for name in [name for name, stamp in self._stamps.items() if stamp.is_outdated()]:
                self._note_patch(name)
        return self._modules

    def _note_patch(self, name: str) -> None:
        counts = self._modules.patches
        self._modules = self._modules._replace(patches=counts | {name: counts.get(name, 0) + 1})
        self._stamp(name)

    def _stamp(self, name: str) -> None:
        """The extension may be loaded later, but only in IPython."""
        if "IPython" in sys.modules and is_users(names := attributes_of(sys.modules.get(name))):
            self._stamps[name] = patches.Stamp(names)

    def _note(self, names: set[str]) -> None:
        files = self._modules.files.copy()
        self._noted |= names
        for name in names:
            self._specs.setdefault(name, _spec_of(name))
            is_package = False
            while name:
                attributes = attributes_of(sys.modules.get(name))
                if isinstance(attributes.get("__file__"), str):
                    files[name] = attributes["__file__"]
                elif is_package:  # pytest makes such packages up, for a test that it loads by path
                    files[name] = list(attributes.get("__path__", ()))
                name, is_package = name.rpartition(".")[0], True
        self._modules = self._modules._replace(files=files)

    def _note_reloads(self, names: set[str]) -> None:
        """Reloading gives a module a new spec, and moves it to the end of `sys.modules`."""
        reloads = self._modules.reloads.copy()
        for name in (each for each in sys.modules.copy() if each in names):
            self._specs[name] = _spec_of(name)
            if name in self._stamps and self._stamps[name].has_old_code_changed():
                self._note_patch(name)
            self._stamp(name)
            if name != "__main__":
                reloads[name] = reloads.pop(name, 0) + 1
        self._modules = self._modules._replace(reloads=reloads)


def _spec_of(name: str, if_unloaded: object = None) -> object:
    return attributes_of(sys.modules.get(name)).get("__spec__", if_unloaded)


class ModuleFinder:
    """The other side. It comes last, for the modules that an ordinary import does not find."""

    def __init__(self) -> None:
        self._modules = Modules([], {}, {}, {})

    def follow(self, modules: Modules) -> None:
        before, self._modules = self._modules, modules
        sys.path += [entry for entry in modules.path if entry not in sys.path]
        if self not in sys.meta_path:
            sys.meta_path.append(self)
        reloaded = _advanced(modules.reloads, before.reloads)
        patched = _advanced(modules.patches, before.patches)
        try:
            for name in dict.fromkeys(reloaded + patched):
                if name in patched:
                    patches.patch(sys.modules[name], name in reloaded)
                else:
                    importlib.reload(sys.modules[name])
        except BaseException:  # to try again
            self._modules = modules._replace(reloads=before.reloads, patches=before.patches)
            raise

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        file = self._modules.files.get(name)
        if isinstance(file, list):
            package = ModuleSpec(name, None)
            package.submodule_search_locations = file
            return package
        return importlib.util.spec_from_file_location(name, file) if file else None


def _advanced(counts: dict[str, int], before: dict[str, int]) -> list[str]:
    return [name for name, n in counts.items() if n != before.get(name) and name in sys.modules]
