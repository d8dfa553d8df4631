"""pybind11's conduit method, which it calls on an argument that is not of the class it expects."""

from typing import Any


class StandIn:
    """torch's C++ functions take this for the object that `_original` returns, if it gives one."""

    def _original(self) -> Any:
        raise NotImplementedError

    def _pybind11_conduit_v1_(self, *request: object) -> object:
        original = self._original()
        return None if original is None else original._pybind11_conduit_v1_(*request)
