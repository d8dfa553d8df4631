"""A class from the script is the same class on a rank."""

import sys

import pytest

from tests.launcher.programs import passes


def test_classes_keep_their_nature_and_their_hooks_do_not_run_again(box):
    box.write("class Keyed:\n def __init_subclass__(cls, *, key): cls.key = key", "library.py")
    passes(
        box,
        """
        import abc, datetime, library

        ranks = dist.start(1)
        def agrees(function):
            there, here = run(function), function()
            assert there == here, (there, here)

        @dataclasses.dataclass(frozen=True)
        class Point:
            x: int
            def cost(self):
                return COSTS.get(self), WEIGHTS
            def __hash__(self):
                return int(WEIGHTS[0] * self.x)
        WEIGHTS = np.ones(1)
        COSTS = {Point(1): 5}
        agrees(lambda: Point(1).cost()[0])

        class Packed:
            def __getstate__(self):
                return "1"
            def __setstate__(self, text):
                self.value = int(text)
            def default(self):
                return DEFAULT.value
        DEFAULT = Packed()
        assert run(lambda: Packed().default()) == 1

        class Vector(typing.NamedTuple):
            x: int
            y: int = 0
            def is_origin(self):
                return self == ORIGIN
        ORIGIN = Vector(0)
        agrees(lambda: (Vector(0).is_origin(), Vector(1), hasattr(ORIGIN, "__dict__")))

        class Slotted:
            __slots__ = ("__hidden", "x")
            def __init__(self):
                self.x = self.__hidden = 1
        assert run(Slotted).x == 1
        agrees(lambda: (hasattr(Slotted(), "__dict__"), Slotted.__slots__))

        NAMES = []
        class Meta(abc.ABCMeta):
            def __new__(meta, name, bases, body, **keywords):
                NAMES.append(name)
                return super().__new__(meta, name, bases, body, **keywords)
        class Base(metaclass=Meta):
            registry = {}
            def __init_subclass__(cls, *, key):
                Base.registry[cls.name] = cls, key
            @abc.abstractmethod
            def act(self): ...
        class First(Base, key=1):
            name = "a"
        class Outside(library.Keyed, key=3):
            class Inner:
                pass
        Base.register(Slotted)
        agrees(lambda: (NAMES, Base.registry, inspect.isabstract(First), issubclass(Slotted, Base)))
        class Second(Base, key=2):
            name = "b"
        agrees(lambda: (NAMES, Base.registry, Outside.key, Outside.Inner.__qualname__))
        def subclass():
            class Third(Base, key=3):
                name = "c"
            return NAMES, sorted(Base.registry)
        agrees(subclass)

        class Planet(enum.Enum):
            EARTH, MARS = (5.0, 2.0), (1.0, 1.0)
            def __init__(self, mass, radius):
                self.mass = mass
        Planet.EARTH.next = Planet.MARS
        class Bits(enum.IntFlag):
            A, B = 1, 2
        class Word(str, enum.Enum):
            A = ALIAS = "a"
            def __new__(cls, text):
                member = str.__new__(cls, text.upper())
                member._value_ = text
                return member
            @classmethod
            def _missing_(cls, value):
                return cls.A
        class Pair(tuple, enum.Enum):
            ONE = (1, 2)
        class Day(datetime.date, enum.Enum):
            FIRST = 2000, 1, 2
        agrees(lambda: (Planet((5.0, 2.0)).mass, Planet.EARTH.next, Bits.A | Bits.B, ~Bits.A))
        agrees(lambda: (Word("z"), Word.A + "", [*Word.__members__], Pair.ONE[1], Day.FIRST.day))

        @dataclasses.dataclass
        class Record:
            a: int
            b: list = dataclasses.field(default_factory=list)
        def extend():
            @dataclasses.dataclass
            class Longer(Record):
                c: int = 1
            missing = [f.default is dataclasses.MISSING for f in dataclasses.fields(Longer)]
            return dataclasses.asdict(Longer(1)), missing
        agrees(extend)

        T, P = typing.TypeVar("T"), typing.ParamSpec("P")
        class Box(typing.Generic[T]):
            def call(self, function: typing.Callable[P, T], *args: P.args): ...
        class Options(typing.TypedDict, total=False):
            a: int
        @typing.runtime_checkable
        class Calls(typing.Protocol):
            def call(self): ...
        agrees(lambda: (isinstance(Box[int](), Calls), Options(a=1), Options.__total__))
        """,
    )


@pytest.mark.skipif(sys.version_info < (3, 12), reason="needs the syntax for type parameters")
def test_type_statements_and_parameters_travel(box):
    passes(
        box,
        """
        ranks = dist.start(1)
        type Tree = list[Tree] | int
        type Pair[T] = tuple[T, T]
        class Box[T: int]:
            def __init__(self, x: T):
                self.x = x
        def first[T, *Ts, **P](tree: Tree, pair: Pair[T]) -> T:
            return Box[int](pair[0]).x, str(Tree.__value__), len(first.__type_params__)
        assert run(first, 0, (1, 2)) == first(0, (1, 2))
        """,
    )
