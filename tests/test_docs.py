"""The manual's samples run, its links lead somewhere, and its names are the exported ones."""

import ast
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import zmqdist
from tests.jobs import needs
from zmqdist.host.variables import KNOWN

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def marks_for(code):
    """Each process takes seconds to import these."""
    used = [name for name in ("torch", "numba", "sklearn") if re.search(rf"\b{name}\b", code)]
    return [needs(*used), pytest.mark.slow] if used else []


SAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}", marks=marks_for(code))
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize("code", SAMPLES)
def test_a_sample_runs(tmp_path, code):
    """One whose first line is `# zmqdist run -n N name.py` is run that way."""
    (tmp_path / "sample.py").write_text(code)
    ranks = re.match(r"# zmqdist run -n (\d+)", code)
    launcher = ["-m", "zmqdist", "run", "-n", ranks[1]] if ranks else []
    command = [sys.executable, *launcher, "sample.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#\s]+\.\w+)[)#]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def documented_names():
    """Under each heading of docs/api.md that names a module, the first column of the tables."""
    sections = re.split(r"^## `([\w.]+)`\n", (ROOT / "docs/api.md").read_text(), flags=re.MULTILINE)
    for module, text in zip(sections[1::2], sections[2::2], strict=True):
        cells = re.findall(r"^\| (`.*?) \|", text, re.MULTILINE)
        yield pytest.param(
            module, {n for c in cells for n in re.findall(r"`(\w+)[(`]", c)}, id=module
        )


@pytest.mark.parametrize(("module", "names"), list(documented_names()))
def test_the_exported_names_are_exactly_the_documented_ones(module, names):
    if module in ("zmqdist.autograd", "zmqdist.optim"):
        pytest.importorskip("torch")
    loaded = importlib.import_module(module)
    assert set(loaded.__all__) == names - {"breakpoint"}
    assert all(hasattr(loaded, name) for name in names)


def test_type_checkers_see_the_same_names():
    stub = ast.parse((ROOT / "zmqdist/__init__.pyi").read_text())
    names = {a.asname for node in stub.body if isinstance(node, ast.ImportFrom) for a in node.names}
    assert names | {"__version__"} == set(dir(zmqdist))


def test_every_variable_in_the_source_is_known_and_documented():
    sources = [*ROOT.glob("zmqdist/**/*.py"), *ROOT.glob("shm/*.py")]
    used = {name for path in sources for name in re.findall(r"\bZMQDIST_\w+", path.read_text())}
    documented = set(re.findall(r"ZMQDIST_\w+", (ROOT / "docs/configuration.md").read_text()))
    assert used == set(KNOWN) == documented


def test_every_example_has_a_test():
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    assert [path.name for path in ROOT.glob("examples/*.py") if path.name not in tests] == []


def test_importing_everything_is_silent_and_leaves_torch_and_asyncio_alone():
    code = (
        "import sys, zmqdist; from zmqdist import *; zmqdist.rpc; "
        "assert not {'torch', 'asyncio'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
