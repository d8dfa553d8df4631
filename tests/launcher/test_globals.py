"""A function behaves on a rank as it does in one process."""

import functools
import random
import sys
import types

import numpy as np
import pytest

import zmqdist as dist
from tests.jobs import needs
from tests.launcher.programs import passes

PROGRAM = """
    ranks = dist.start(2)

    settings = {"fixed": types.MappingProxyType({}), "rate": 1}
    assert ranks.run(lambda: settings["rate"]) == [1, 1]
    settings["rate"] = 2
    assert ranks.run(lambda: settings["rate"]) == [2, 2]

    total, table = 0, None
    def count():
        global total
        total += 1
        return total
    def fill():
        global table
        if table is None:
            table = []
        table.append(1)
        return len(table)
    assert ranks.run(count) == [1, 1]
    refused(lambda: ranks.run(count), "'total'", "push")
    for _ in range(2):
        ranks.push(total=0)
        assert [ranks.run(count)[0] for _ in range(3)] + ranks.pull("total") == [1, 2, 3, 3, 3]
    total = 10
    assert ranks.run(count) == [11, 11]
    assert [ranks.run(fill)[1] for _ in range(3)] == [1, 2, 3]

    class Log:
        lines, prefix, gone = [], "a", 1
        def add(self):
            self.lines.append(self.prefix + suffix)
            return self.lines
    @functools.lru_cache
    def square(n):
        return n * n
    def remembers(calls=[]):
        calls.append(square(3))
        return len(calls), square.cache_info().hits
    suffix = "x"
    ranks.run(lambda: Log().add())
    Log.prefix, suffix = "b", "y"
    del Log.gone
    assert ranks.run(lambda: (Log().add(), hasattr(Log, "gone")))[0] == (["ax", "by"], False)
    assert [ranks.run(remembers)[0] for _ in range(3)] == [(1, 0), (2, 1), (3, 2)]

    def make():
        global made_there
        made_there = Log()
    ranks.run(make)
    suffix = "z"
    assert ranks.run(lambda: made_there.add()[-1]) == ["bz", "bz"]

    method = Log.add
    (returned, _), suffix = ranks.run(lambda: made_there), "here"
    assert type(returned) is Log and Log.add is method and returned.add() == ["bhere"]
    assert ranks.run(lambda: fill) == [fill, fill]

    from random import uniform
    from numpy.random import rand
    import random
    def draw():
        random.seed(dist.get_rank()), np.random.seed(dist.get_rank())
        return uniform(0, 1), rand()
    expected = [(random.Random(r).random(), np.random.RandomState(r).rand()) for r in range(2)]
    assert ranks.run(draw) == expected
    ranks.close()
    """


@pytest.mark.parametrize("tool", [(), ("-m", "cProfile", "-o", "profile")], ids=["plain", "tool"])
def test_globals_classes_and_caches_behave_as_in_one_process(box, tool):
    passes(box, PROGRAM, *tool)


def test_what_is_shared_here_is_shared_there_and_what_is_dropped_is_freed(box):
    box.write("import helper\ndef answer(): return helper.NUMBER", "mine.py")
    box.write("NUMBER = 1", "helper.py")
    passes(
        box,
        """
        ranks = dist.start(1)
        flat = np.arange(6.0)
        model = {"w": flat[::-2]}
        ranks.run(lambda: model["w"].__imul__(10))
        optimizer = types.SimpleNamespace(model=model)
        ranks.run(lambda given: given.model.update(seen=True), optimizer)
        there = ranks.run(lambda: (optimizer.model is model, flat.tolist(), model["seen"]))
        assert there == [(True, [0, 10, 2, 30, 4, 50], True)]

        class Big:
            pass
        big = Big()
        ranks.run(lambda: globals().update(watcher=weakref.ref(big)))
        here = weakref.ref(big)
        del big
        assert ranks.run(lambda: watcher() is None) == [True] and here() is None

        class Restless:
            def __getstate__(self):
                return {"time": time.time_ns()}
        restless = Restless()
        ranks.run(lambda: bool(restless))
        refused(lambda: ranks.run(lambda: bool(restless)), "'restless'", "push")
        ranks.push(restless=restless)
        assert ranks.run(lambda: bool(restless)) == [True]
        generator = (n for n in ())
        refused(lambda: ranks.run(lambda: bool(generator)), "the global 'generator'")

        REGISTRY = {}
        class Base:
            def __init_subclass__(cls):
                REGISTRY[cls.__name__] = cls
        class Plugin(Base):
            pass
        assert ranks.run(lambda: REGISTRY == {"Plugin": Plugin}) == [True]

        import helper, mine
        assert ranks.run(mine.answer) == [1]
        with open("helper.py", "w") as file:
            file.write("NUMBER = 200")
        importlib.reload(helper)
        assert ranks.run(mine.answer) == [200]

        import xml
        ranks.run(lambda: xml)
        import xml.dom.minidom
        assert ranks.run(lambda: xml.dom.minidom.__name__) == ["xml.dom.minidom"]
        """,
    )


@needs("torch")
def test_a_model_learns_across_calls_with_the_scripts_dtype(box):
    passes(
        box,
        """
        import torch

        torch.set_default_dtype(torch.float64)
        model, generator = torch.nn.Linear(200, 100), torch.Generator()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)
        bias = model.bias.detach()[:3]

        def loss():
            return model(torch.ones(200)).square().mean()
        def step():
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
            return loss().item(), bias.tolist(), torch.rand(1, generator=generator).item()

        with dist.start(1) as ranks:
            ranks.run(lambda: loss().item())
            there = [ranks.run(step)[0] for _ in range(20)]
            ranks.push(model=model)
            assert ranks.run(step)[0][:2] == there[0][:2]
            assert there == [step() for _ in range(20)]

            array, tensor = np.zeros(4), torch.zeros(4)
            of_array, of_tensor = torch.from_numpy(array[1:]), tensor.numpy()[::2]
            run(lambda: (of_array.add_(1), tensor.add_(2)))
            assert run(lambda: (array.tolist(), of_tensor.tolist())) == ([0, 1, 1, 1], [2, 2])

            for is_enabled in (False, True):
                torch.set_grad_enabled(is_enabled)
                assert run(lambda: torch.is_grad_enabled()) == is_enabled
        """,
        env={"PYTHONWARNINGS": "", "OMP_NUM_THREADS": "1"},
    )


@needs("pandas")
def test_tables_that_share_memory_lazily_stay_apart(one):
    import pandas as pd

    def change():
        second.iloc[0, 0] += 1
        return int(first.iloc[0, 0]), int(second.iloc[0, 0])

    table = pd.DataFrame({"a": [1, 2]})
    one.push(first=table, second=table.rename(columns={"a": "b"}))
    assert one.run(change) + one.run(change) == [(1, 2), (1, 3)]


def test_a_cells_source_shows_on_the_ranks(one):
    import inspect
    import linecache

    source, name, cell = "def fails():\n    return 1 / 0  # marked\n", "<cell-7>", {}
    linecache.cache[name] = len(source), None, source.splitlines(True), name
    exec(compile(source, name, "exec"), cell)
    assert one.run(inspect.getsource, cell["fails"]) == [source]
    with pytest.raises(dist.ProcessFailedError, match="1 / 0  # marked"):
        one.run(cell["fails"])


@pytest.fixture(scope="module")
def one():
    with dist.start(1) as ranks:
        yield ranks


first = second = None
OPTIONS = {"rate": 1}


def _rate():
    OPTIONS["calls"] = OPTIONS.get("calls", 0) + 1
    return OPTIONS["rate"], OPTIONS["calls"]


def test_under_pytest_the_tests_module_is_the_program(one, monkeypatch):
    class Local:
        seen = []  # noqa: RUF012

    assert one.run(_rate) + one.run(lambda: _rate()) == [(1, 1), (1, 2)]
    monkeypatch.setitem(OPTIONS, "rate", 2)
    assert one.run(_rate) + one.run(lambda: OPTIONS["calls"]) == [(2, 1), 1]
    assert [one.run(lambda: Local.seen.append(1) or len(Local.seen)) for _ in "ab"] == [[1], [2]]


def test_a_memmap_travels_as_its_file(one, tmp_path):
    def fill(array, number):
        array[...] = number
        return type(array), array.flags.writeable

    mapped = np.memmap(tmp_path / "file", "i2", "w+", offset=6, shape=(3, 4), order="F")
    assert one.run(fill, mapped, 1) == one.run(fill, mapped[1:, ::-2], 2) == [(np.memmap, True)]
    one.run(fill, np.asarray(mapped)[0, :2], 3)
    assert mapped.tolist() == [[3, 3, 1, 1], [1, 2, 1, 2], [1, 2, 1, 2]]
    one.run(fill, np.memmap(tmp_path / "file", "i2", "c"), 4)
    assert mapped.max() == 3
    (tmp_path / "file").unlink()
    with pytest.raises(TypeError, match="writes would be lost"):
        one.run(fill, mapped, 5)


def test_all_ranks_of_a_job_order_a_set_alike(monkeypatch):
    def order():
        return list({f"word {n}" for n in range(50)})

    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    (own, other), (later,) = dist.launch(order, 2), dist.launch(order, 1)
    assert own == other != later


@pytest.mark.parametrize("kind", ["Lock", "Queue", "Value", "Event"])
def test_what_only_a_forked_child_could_share_is_refused_with_the_cure(one, kind):
    import multiprocessing

    value = getattr(multiprocessing.get_context("fork"), kind)(*["i"] * (kind == "Value"))
    with pytest.raises(TypeError, match=r'get_context\("spawn"\)'):
        one.run(id, value)


class Model:
    """The rule, for globals that are lists of numbers and of other lists."""

    def __init__(self, program):
        self.program, self.rank = program, {}
        self.bound = {}  # by name: the program's list, and the record of its copy
        self.records = {}  # by id: the list, its state when it was sent, and its lists' copies

    def use(self, names):
        """All copies that are still good are found first, as if all were sent at once."""
        good = {k: r for k, r in self.records.items() if r[1] == self.state(r[0])}
        copies = {key: copy for record in good.values() for key, copy in record[2].items()}
        for name in names:
            value = self.program[name]
            if id(value) not in good:
                self.copy(value, copies)
                inside = {id(each): copies[id(each)] for each in self.lists_in(value)}
                good[id(value)] = value, self.state(value), inside, self.lists_in(value)
            if self.bound.get(name) is not good[id(value)]:
                self.bound[name], self.rank[name] = good[id(value)], copies[id(value)]
        self.bound = {n: r for n, r in self.bound.items() if self.program[n] is r[0]}
        self.records = {k: r for k, r in good.items() if k in map(id, self.program.values())}

    def copy(self, value, copies):
        if not isinstance(value, list):
            return value
        if id(value) not in copies:
            copies[id(value)] = [self.copy(each, copies) for each in value]
        return copies[id(value)]

    def state(self, value):
        return (id(value), [*map(self.state, value)]) if isinstance(value, list) else value

    def lists_in(self, value):
        inner = (self.lists_in(each) for each in value if isinstance(each, list))
        return functools.reduce(list.__add__, inner, [value])


@pytest.mark.skipif("t" in sys.abiflags, reason="there all code counts as kept by the rank")
@pytest.mark.parametrize("seed", range(8))
def test_random_programs_follow_the_rule(one, seed):
    choose, numbers = random.Random(seed), iter(range(10**6))
    program = {name: [next(numbers)] for name in "abcd"}
    model = Model(program)

    def innermost(value):
        return innermost(value[-1]) if isinstance(value[-1], list) else value

    for _ in range(150):
        x, y = choose.sample("abcd", 2)
        action = choose.choice(["assign", "alias", "nest", "change", "part", "run", "run", "run"])
        if action == "run":
            body = choose.choice(
                [
                    f"{x}.insert(0, {-next(numbers)})",
                    f"innermost({x}).insert(0, {-next(numbers)})",
                    f"{x} = [{-next(numbers)}, {y}]",
                    "pass",
                ]
            )
            source = f"def f(innermost):\n global {x}\n {body}\n return {x}, {y}, {x} is {y}"
            exec(source, scratch := {})
            model.use([x, y])
            there, expected = (
                types.FunctionType(scratch["f"].__code__, names) for names in (program, model.rank)
            )
            assert one.run(there, innermost) == [expected(innermost)], source
        elif action == "change":
            innermost(program[x]).insert(0, next(numbers))
        else:
            program[x] = {
                "assign": [next(numbers)],
                "alias": program[y],
                "nest": [next(numbers), program[y]],
                "part": innermost(program[y]),
            }[action]
