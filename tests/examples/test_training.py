import re

import pytest

from tests.examples.running import run_example

pytest.importorskip("torch")


@pytest.mark.parametrize(("example", "ranks"), [("parameter_server.py", 3), ("ddp.py", 2)])
def test_it_learns_the_digits(example, ranks):
    printed = run_example(example, ranks=ranks).stdout
    assert float(re.search(r"accuracy .*: (\S+)", printed)[1]) > 0.8
