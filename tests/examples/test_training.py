import re

import pytest

from tests.examples.running import run_example
from tests.jobs import needs

pytestmark = [pytest.mark.slow, needs("torch")]


@pytest.mark.parametrize(("example", "ranks"), [("parameter_server.py", 3), ("ddp.py", 2)])
def test_it_learns_the_digits(example, ranks):
    printed = run_example(example, ranks=ranks).stdout
    assert float(re.search(r"accuracy .*: (\S+)", printed)[1]) > 0.8
