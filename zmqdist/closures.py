"""The pickler for functions that have no importable name."""

import marshal
import types
from typing import Any

import cloudpickle


class ClosurePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle drops a function's file name, and tracebacks would then show no source."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is types.CodeType:
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)
