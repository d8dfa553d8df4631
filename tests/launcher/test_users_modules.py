"""Objects and code that a script takes from the user's other modules."""

from tests.jobs import needs
from tests.launcher.programs import passes

UTILS = """
import functools, os, types

RANK = int(os.environ.get("RANK", -1))
DEFAULT = object()
verbose, label, late = True, "first", None
settings, calls, seen, both, tags = {"rate": 1}, [], [], [], {"a", "b", "c"}
net = types.SimpleNamespace(weights=[0])

class Options:
    depth = 1
options = Options()

def set_verbose(value):
    global verbose
    verbose = value

def logged(function):
    @functools.wraps(function)
    def wrapper():
        calls.append(function.__name__)
        return RANK, verbose, label
    return wrapper

def read(given=DEFAULT, settings=settings, options=options):
    return given is DEFAULT, settings["rate"], options.depth
"""


def test_a_modules_objects_are_the_ranks_own_with_the_programs_changes(box):
    box.write(UTILS, "utils.py")
    passes(
        box,
        """
        import utils
        from utils import DEFAULT, both, net, options, read, seen, settings, tags

        ranks = dist.start(2)
        run(lambda: (utils.set_verbose(False), utils.seen.append(1), utils.both.append(1)))

        @utils.logged
        def save():
            pass
        utils.label = "second"
        assert ranks.run(lambda: save()) == [(0, False, "second"), (1, False, "second")]
        assert run(lambda: utils.calls) == ["save"]

        assert run(read, DEFAULT) == (True, 1, 1)
        options.depth, holder = 2, [settings, DEFAULT]
        def change():
            holder[0]["rate"] += 1
            return read(holder[1]), options is utils.options, tags is utils.tags
        assert [run(change), run(change)] == [((True, n, 2), True, True) for n in (2, 3)]
        settings["rate"] = 10
        assert run(change)[0] == (True, 11, 2)
        assert run(lambda: (seen, seen is utils.seen)) == ([1], True)

        optimizer = [net.weights]
        assert run(lambda: (net is utils.net, optimizer[0] is utils.net.weights)) == (True, True)

        utils.late = late = [5]
        assert run(lambda: (late, late is utils.late)) == ([5], True)

        both.append(2)
        refused(lambda: run(lambda: both), "utils.both", "push(both=both)")
        ranks.push(both=both)
        assert run(lambda: (both, utils.both)) == ([2], [2])
        """,
    )


@needs("IPython")
def test_ranks_follow_ipythons_autoreload(box):
    source = """
        def answer():
            return 1
        class Kind:
            def value(self):
                return 1
        """
    box.write(source, "mine.py")
    passes(
        box,
        """
        from IPython.core.interactiveshell import InteractiveShell

        shell = InteractiveShell.instance(user_module=sys.modules["__main__"])
        def cell(text):
            shell.run_cell(text).raise_error()

        ranks = dist.start(1)
        cell("%load_ext autoreload\\n%autoreload 2")
        cell("import mine; from mine import Kind")
        def look():
            return mine.answer(), Kind().value()
        assert run(look) == (1, 1)
        # IPython reloads a module whose data has changed, and otherwise replaces only its code.
        edits = [(1, 22, ""), (22, 333, ""), (333, 4444, "DATA = 1"), (4444, 55555, "2")]
        for before, after, more in edits:
            with open("mine.py") as file:
                edited = file.read().replace(f"return {before}", f"return {after}")
            with open("mine.py", "w") as file:
                file.write(edited + more)
            os.utime("mine.py", (time.time() + after,) * 2)
            assert run(look) == look() and mine.answer() == before
            cell("pass")
            assert run(look) == look() and mine.answer() == after
        """,
        env={"IPYTHONDIR": str(box.folder), "PYTHONWARNINGS": "ignore"},
    )
