"""Holds an object that exists only between `init_rpc` and `shutdown`."""

from typing import Generic, TypeVar

T = TypeVar("T")


class Current(Generic[T]):
    def __init__(self) -> None:
        self.value: T | None = None

    def require(self) -> T:
        if self.value is None:
            raise not_initialized()
        return self.value

    def clear(self, value: T) -> None:
        """Forget `value`, unless a later `init_rpc` has replaced it already."""
        if self.value is value:
            self.value = None


def inherited() -> RuntimeError:
    return RuntimeError("RPC belongs to the process that started it; a forked child cannot use it")


def not_initialized() -> RuntimeError:
    return RuntimeError(
        "RPC has not been initialized, or has been shut down; call init_rpc() first"
    )
