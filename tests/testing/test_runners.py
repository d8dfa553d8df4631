"""Ranks find their test however the runner found it."""

import pytest

MODULE = """
    import pickle, unittest
    from zmqdist.testing import MultiProcessTestCase
    {imports}

    def by_name():
        pass

    class TestIt(MultiProcessTestCase):
        world_size = 1

        def setUp(self):
            self._spawn_processes()

        def test_it(self):
            assert pickle.loads(pickle.dumps(by_name)) is by_name
            {body}

    if {guard}:
        unittest.main()
    """
FAIL = "self.fail(f'reached in rank {self.rank} with {NAME}')"
PYTEST = ["-m", "pytest", "-p", "no:cacheprovider", "-rs"]
QUICK = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}


def write(box, package, body=FAIL, guard="__name__ == '__main__'"):
    if package:
        box.write("NAME = 'imports'", "suite/__init__.py")
    imports = "from . import NAME" if package else "NAME = 'imports'"
    box.write(MODULE.format(imports=imports, body=body, guard=guard), "suite/test_it.py")


@pytest.mark.parametrize(
    ("package", "command"),
    [
        (False, ["suite/test_it.py"]),
        (False, ["-m", "unittest", "discover", "suite"]),
        (False, [*PYTEST, "suite"]),
        (True, ["-m", "suite.test_it"]),
        (True, ["-m", "unittest", "suite.test_it"]),
        (True, [*PYTEST, "suite"]),
        (True, [*PYTEST, "--import-mode=importlib", "suite"]),
    ],
)
def test_the_body_runs_in_the_rank(box, package, command):
    write(box, package)
    result = box.python(*command, env=QUICK)
    assert result.returncode == 1
    assert "AssertionError: reached in rank 0 with imports" in result.stdout + result.stderr


def test_a_module_that_no_import_can_reach_is_loaded_by_its_path(box):
    text = MODULE.format(imports="", body="import pytest; pytest.skip('in the rank')", guard=False)
    box.write(text, "my.tests/test_it.py")
    result = box.python(*PYTEST, "--import-mode=importlib", "my.tests", env=QUICK)
    assert result.returncode == 0, result.stdout
    assert "1 skipped" in result.stdout
    assert "in the rank" in result.stdout


def test_a_script_with_no_main_guard_fails_and_does_not_multiply(box):
    write(box, package=False, body="pass", guard=True)
    result = box.python("suite/test_it.py")
    assert result.returncode == 1
    assert "call unittest.main() under" in result.stderr
