"""What ranks keep from run to run, and what does and does not reset it."""

from tests.jobs import needs
from tests.launcher.programs import passes


def test_code_that_a_rank_holds_sees_changes_and_other_code_is_left_alone(box):
    passes(
        box,
        """
        ranks = dist.start(2)

        scale, options = 2, {"step": 2}
        def batches():
            while True:
                yield options["step"]
        def helper(x):
            return x * factor
        def spare():
            return extra
        class Model:
            def apply(self):
                return helper(1)
        class Factory:
            def make(self):
                return product
        def set_up():
            global closure, generator, model, alias, kind
            model = Model()
            if dist.get_rank():
                closure, generator, alias, kind = lambda: scale, batches(), spare, Factory
        def use():
            if dist.get_rank():
                return closure(), next(generator), model.apply(), alias(), kind().make()
        factor = extra = product = 2
        ranks.run(set_up)
        class Model:
            pass
        for number in range(2, 6):
            scale = factor = extra = product = options["step"] = number
            assert ranks.run(use)[1] == (number,) * 5

        # An instance that came in a global, which the program has dropped since.
        class Part:
            def size(self):
                return size
        whole, size = {"part": Part()}, 1
        run(lambda: globals().update(part=whole["part"]))
        del whole
        for size in range(3):
            assert run(lambda: part.size()) == size

        class Watched:
            reads = []
            def __reduce__(self):
                Watched.reads.append(1)
                return int, ()
        def is_read_by_an_empty_run():
            run(lambda: 1)
            Watched.reads.clear()
            run(lambda: 1)
            return bool(Watched.reads)
        def is_left_alone():  # a free-threaded Python does not count references to code
            return "t" in sys.abiflags or not is_read_by_an_empty_run()
        def decorated(function):
            return functools.wraps(function)(lambda *args: function(*args))
        @dataclasses.dataclass
        class Base:
            items: list = dataclasses.field(default_factory=list)
        class Data(Base):
            @property
            def value(self):
                return super().__repr__() and watched
            @functools.cached_property
            def cached(self):
                return watched
        @functools.lru_cache
        def cached():
            return watched
        @decorated
        def evaluate(data: Data):
            return [data.value + cached() for _ in "a"]
        watched = Watched()
        assert run(lambda: evaluate(Data())) == [0] and is_left_alone()
        refused(lambda: run(lambda: Data().value / 0), "ZeroDivisionError")
        assert is_left_alone()
        run(lambda: globals().update(data=Data()))
        assert is_read_by_an_empty_run()

        watched = (n for n in ())
        assert run(lambda: data.items) == []
        refused(lambda: run(lambda: data.value), "NameError", "watched")
        watched = Watched()
        assert run(lambda: data.value) == 0
        run(lambda: globals().pop("data") and None)
        assert is_left_alone()
        """,
    )


def test_pushes_arguments_counters_and_caches(box):
    passes(
        box,
        """
        ranks = dist.start(1)

        def activation(x: int):
            return x
        common = activation, np.dtype("f4"), functools.reduce
        model, log = {"w": [0], "common": common}, [common]
        optimizer = {"parameters": model["w"]}
        def train():
            optimizer["parameters"][0] += 1
            log.append(1)
            return model["w"][0], len(log) - 1
        assert [run(train), run(train)] == [(1, 1), (2, 2)]
        ranks.push(initial=model)
        assert run(train) == (3, 3) and ranks.pull("initial")[0]["w"] == [0]
        ranks.push(model=model)
        assert [run(train), run(train)] == [(1, 4), (2, 5)]

        class Trainer:
            def __init__(self):
                self.steps = 0
            def step(self):
                self.steps += 1
                return self.steps
            @functools.cached_property
            def names(self):
                return ["a"]
        def add(array):
            array += 1
            return int(array[0])
        trainer, nested, array = Trainer(), {"all": [Trainer()]}, np.zeros(1)
        bound = functools.partial(add, np.zeros(1))
        for call, by_name in [
            (lambda: run(trainer.step), lambda: trainer.step()),
            (lambda: run(Trainer.step, nested["all"][0]), lambda: nested["all"][0].step()),
            (lambda: run(add, array), lambda: add(array)),
            (lambda: run(bound), lambda: bound()),
        ]:
            assert [call(), call(), run(by_name), call()] == [1, 2, 3, 4]
        array[0] = 10
        assert [run(add, array), run(add, np.zeros(1)), run(add, np.zeros(1))] == [11, 1, 1]

        assert trainer.names == ["a"] and run(trainer.step) == 5 and run(trainer.step) == 6
        trainer.names.append("b")
        assert run(lambda: trainer.names) == ["a", "b"]
        trainer = Trainer()
        run(trainer.step)
        trainer.names = ["assigned"]
        assert run(lambda: trainer.names) == ["assigned"]

        class Counted:
            made = calls = 0
            def __init__(self):
                Counted.made += 1
            @staticmethod
            def rate(scale=1):
                return scale
        class Plain:
            calls = 0
            def call(self):
                self.calls += 1
                return self.calls
        assert run(lambda: Counted().made) == 1
        refused(lambda: run(lambda: Counted().made), "Counted.made", "push(Counted=Counted)")
        for _ in range(2):
            ranks.push(Counted=Counted)
            assert [run(lambda: Counted().made) for _ in range(3)] == [1, 2, 3]
        Counted.rate.__defaults__ = (2,)
        assert run(lambda: Counted.rate()) == 2
        assert [run(lambda: Plain().call()) for _ in range(2)] == [1, 1]

        @functools.lru_cache
        def lookup():
            return answer
        answer = 1
        assert run(lookup) == 1
        answer = 2
        assert run(lookup) == 1
        lookup.cache_clear()
        assert run(lookup) == 2
        """,
    )


@needs("scipy")
def test_reading_a_sparse_matrix_does_not_reset_it(box):
    passes(
        box,
        """
        import scipy.sparse

        ranks, matrix = dist.start(1), scipy.sparse.csr_matrix(np.eye(2))
        def add():
            matrix.data += 1
            return matrix.data[0]
        assert [run(add), matrix.max(), run(add)] == [2, 1, 3]
        """,
    )
