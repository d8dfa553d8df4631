import pytest

from tests.failures.sandbox import sandbox


@pytest.fixture
def box(tmp_path, monkeypatch):
    with sandbox(tmp_path, monkeypatch) as made:
        yield made
