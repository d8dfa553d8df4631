"""A clear error for a program whose own `shm.py` hides the package that zmqdist is built on."""

import importlib.util
import os
import sys


def check() -> None:
    """torch imports zmqdist in every program, so the error comes only once zmqdist is used."""
    loaded = sys.modules.get("shm")
    spec = getattr(loaded, "__spec__", None) if loaded else importlib.util.find_spec("shm")
    if spec and spec.origin and not os.path.exists(f"{os.path.dirname(spec.origin)}/_core.pyi"):
        sys.meta_path.insert(0, _Refusal(spec.origin))


class _Refusal:
    def __init__(self, culprit: str) -> None:
        self._culprit = culprit

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name.startswith("zmqdist.") and name != "zmqdist.torch_backend":
            raise ImportError(
                f"{self._culprit} hides the package 'shm', which is a part of zmqdist; rename it"
            )
