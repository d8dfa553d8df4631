import pytest

from tests.failures.conftest import box  # noqa: F401
from zmqdist.futures import ProcessPoolExecutor


@pytest.fixture(scope="module")
def pool():
    with ProcessPoolExecutor(2) as made:
        yield made


@pytest.fixture(scope="module")
def one():
    with ProcessPoolExecutor(1) as made:
        yield made
