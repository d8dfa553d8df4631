"""A torch future that is given the outcome of one of ours."""

import functools
import sys
from typing import Any, NoReturn

from zmqdist.serialization import exceptions


class TorchFuture:
    """Make one only after torch has been imported.

    Python can fail a torch future in two ways. If a callback of `then` raises, `wait_all` raises
    at once, but with a plain `RuntimeError`. If a function raises when the value is read, the error
    keeps its class, but `wait_all` first waits for the other futures. The class matters more.
    """

    def __init__(self) -> None:
        self._source = sys.modules["torch"].futures.Future()
        self.future = self._source.then(lambda source: source.value())

    def complete(self, value: object, error: BaseException | None) -> None:
        if error is not None:
            from zmqdist.private.torch import check_when_read

            # Only a description is kept. The error's traceback may lead back to this object, and
            # the garbage collector cannot see a cycle that passes through torch's C++ objects.
            failure = exceptions.describe(error, "")._replace(origin="")
            failing = self._source if type(error) is RuntimeError else self.future
            check_when_read(failing, functools.partial(_raise, failure))
        self._source.set_result(value)


def _raise(failure: exceptions.RemoteException, _: Any) -> NoReturn:
    raise exceptions.rebuild(failure)
