"""Other projects' private names appear only where docs/architecture.md says that they do."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCES = {
    str(path.relative_to(ROOT)): list(ast.walk(ast.parse(path.read_text())))
    for package in ("zmqdist", "shm")
    for path in (ROOT / package).rglob("*.py*")
    if path.suffix in (".py", ".pyi") and path.parent.name != "private"
}
DOCUMENTED = {
    "_asdict",
    "_exit",
    "_fields",
    "_getframe",
    "_make",
    "_replace",
    "_value_",
    "_xoptions",
}
ALLOWED = {
    "shm/reentry.py": {"_is_owned"},
    "zmqdist/launcher/bootstrap.py": {"_run_module_as_main"},
    "zmqdist/torch_backend/__init__.py": {"_plugins"},
}
BY_NAME = ("getattr", "hasattr", "setattr", "attrgetter", "methodcaller")


def defined(node):
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            yield name
        case ast.Name(id=name, ctx=ast.Store()):
            yield name
        case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
            yield name
        case ast.Subscript(slice=ast.Constant(value=name), ctx=ast.Store()):
            yield name


def used(node):
    match node:
        case ast.Attribute(attr=name):
            yield name
        case ast.Import(names=names):
            yield from (part for each in names for part in each.name.split("."))
        case ast.ImportFrom(module=module, names=names):
            yield from (*module.split("."), *(each.name for each in names))
        case ast.Call(func=ast.Name(id=call) | ast.Attribute(attr=call)) if call in BY_NAME:
            for argument in node.args[:2]:
                if isinstance(argument, ast.Constant):
                    yield from str(argument.value).split(".")


OURS = {name for nodes in SOURCES.values() for node in nodes for name in defined(node)} | {"_core"}


def foreign(nodes):
    """The private names that our source does not define. One that it does escapes this check."""
    names = {name for node in nodes for name in used(node) if re.match("_(?!_|Multi)", name)}
    return names - OURS - DOCUMENTED


def test_no_other_file_uses_a_foreign_private_name():
    found = {path: foreign(nodes) - ALLOWED.get(path, set()) for path, nodes in SOURCES.items()}
    assert {path: names for path, names in found.items() if names} == {}


def test_each_way_to_reach_a_name_is_noticed():
    code = "import a._b; from a._c import _d; a._e = a._f.g; getattr(a, '_h'); self._lock, a._exit"
    assert foreign(ast.walk(ast.parse(code))) == {"_b", "_c", "_d", "_e", "_f", "_h"}
