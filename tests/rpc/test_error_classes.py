import errno
import pickle

import pytest

from zmqdist.base.error_classes import also_as
from zmqdist.serialization import exceptions


class KeywordError(Exception):
    def __init__(self, *, code):
        super().__init__(f"code {code}")
        self.code = code


class SealedError(Exception):
    def __init_subclass__(cls):
        raise TypeError("no subclasses")


ERRORS = [
    Exception("plain"),
    KeyError("key"),
    FileNotFoundError(errno.ENOENT, "No such file", "name"),
    UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
    KeywordError(code=3),
]


@pytest.mark.parametrize("error", ERRORS, ids=lambda error: type(error).__name__)
def test_an_error_keeps_both_classes_and_its_fields_from_worker_to_worker(error):
    both = also_as(RuntimeError, error)
    assert (str(both), both.args) == (str(error), error.args)
    for hop in range(3):
        assert isinstance(both, type(error)) and isinstance(both, RuntimeError)
        assert str(error) in str(both)
        for field in ("errno", "filename", "reason", "code"):
            assert getattr(both, field, None) == getattr(error, field, None)
        both = exceptions.rebuild(exceptions.describe(both, f"worker {hop}"))


def test_plain_pickle_keeps_both_classes():
    error = pickle.loads(pickle.dumps(also_as(RuntimeError, ValueError("text"))))
    assert isinstance(error, ValueError) and isinstance(error, RuntimeError)


def test_an_error_that_needs_no_copy_or_allows_none_is_returned_as_it_is():
    for error in (RecursionError(), SealedError()):
        assert also_as(RuntimeError, error) is error
