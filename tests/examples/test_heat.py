import re

import numpy as np
import pytest

from tests.examples.running import run_example


@pytest.mark.parametrize("ranks", [1, 4])
def test_the_plate_is_the_one_that_a_plain_loop_gives(ranks):
    plate = np.zeros((13, 13))
    plate[0] = 100
    for _ in range(30):
        old = plate.copy()
        for i, j in np.ndindex(11, 11):
            plate[i + 1, j + 1] = np.mean(old[[i, i + 2, i + 1, i + 1], [j + 1, j + 1, j, j + 2]])

    printed = run_example("heat.py", "--size", "11", "--steps", "30", ranks=ranks).stdout

    assert float(re.search(r"mean (\S+),", printed)[1]) == pytest.approx(plate[1:-1, 1:-1].mean())
    assert "one process gets the same numbers" in printed


def test_too_few_rows_are_refused():
    done = run_example("heat.py", "--size", "1", ranks=2, check=False)
    assert done.returncode == 1 and "--size must be at least the 2 ranks" in done.stderr
