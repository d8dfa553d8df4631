import numpy as np
import pytest

from zmqdist import testing

case = testing.MultiProcessTestCase()
GRID = np.arange(6.0).reshape(2, 3)
BIG = np.array([2**62])


@pytest.mark.parametrize(
    "arguments",
    [
        (GRID, GRID + 1e-7),
        (GRID, GRID + 0.4, 0.5),
        (GRID, GRID.astype(int).tolist()),
        ({"a": [GRID, (1, "x")]}, {"a": [GRID.copy(), (1, "x")]}),
        (np.array([np.nan, np.inf]), np.array([np.nan, np.inf])),
        (np.array([3]), 3),
        (np.empty((0, 5)), np.empty((0, 5))),
        (np.uint8([1]), np.uint8([2]), 1),
        (np.array(["a", "b"]), ["a", "b"]),
        (0.1 + 0.2, 0.3),
        (10, 11, 1),
        ({1, 2}, {2, 1}),
        (None, None),
    ],
)
def test_these_are_equal(arguments):
    case.assertEqual(*arguments)
    with pytest.raises(AssertionError):
        case.assertNotEqual(*arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            (GRID, np.where(GRID == 5, 9, GRID)),
            r"1 of 6 elements differ, first at \[1, 2\]: 5.0 != 9",
        ),
        ((GRID, GRID + 1e-7, 0), "6 of 6"),
        ((GRID, GRID.T), "shapes differ"),
        ((np.ones((2, 2)), np.ones(2)), "shapes differ"),
        ((np.ones(2), 1), "shapes differ"),
        ((BIG, BIG + 1), "1 of 1"),
        ((np.uint8([0]), np.uint8([255]), 1), "1 of 1"),
        ((np.array([np.nan]), np.array([0.0])), "nan != 0"),
        ((np.array([np.inf]), np.array([-np.inf])), "inf != -inf"),
        ((np.array([1]), None), "1 != None"),
        ((np.array([1]), "1"), "1 != 1"),
        (({"a": [0, GRID]}, {"a": [0, -GRID]}), r"at \['a'\]\[1\]: 5 of 6"),
        (({"a": 1}, {"a": 1, "b": 2}), "keys differ"),
        (([1], [1, 2]), "lengths differ"),
        ((2**80, 2**80 + 1), "!="),
        (("a", "b", "my words"), "'a' != 'b' : my words"),
        ((1, 3, 1, "my words"), "1 != 3 : my words"),
    ],
)
def test_these_differ(arguments, message):
    with pytest.raises(AssertionError, match=message):
        case.assertEqual(*arguments)
    case.assertNotEqual(*arguments)


def test_tensors_compare_like_arrays():
    torch = pytest.importorskip("torch")
    tensor = torch.arange(6.0, requires_grad=True).reshape(2, 3)
    for same in (tensor, tensor.bfloat16(), tensor.long(), tensor.to_sparse(), tensor.cfloat()):
        case.assertEqual([same], [GRID])
        with pytest.raises(AssertionError, match="5 of 6"):
            case.assertEqual({0: same}, {0: tensor * 2})
