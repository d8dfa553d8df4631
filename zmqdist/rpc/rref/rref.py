"""A reference to an object that lives on one worker."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar

from zmqdist.base.arrays import is_tensor
from zmqdist.base.error_classes import also_as
from zmqdist.base.units import Timeout
from zmqdist.errors import DistTimeoutError
from zmqdist.rpc.core.scope import current_scope
from zmqdist.rpc.core.workers import WorkerInfo
from zmqdist.rpc.functions import DeferredResult, run
from zmqdist.rpc.rref.context import Reference, current_context
from zmqdist.serialization import exceptions

T = TypeVar("T")


class RRef(Generic[T]):
    """A remote reference: it stands for an object that stays on one worker, its owner.

    `remote` returns one, and `RRef(value)` makes one for an object of this worker. It can be passed
    in any call's arguments or result. The owner frees the object when the last RRef to it is gone.

    Args:
        value: The object, which this worker will own.
        type_hint: Ignored; accepted for programs written for torch.

    Raises:
        RuntimeError: RPC is not running.

    Example:
        >>> table = rpc.remote("worker1", dict)
        >>> table.rpc_sync().update(a=1)
        >>> table.to_here()
        {'a': 1}
    """

    def __init__(self, value: T, type_hint: object = None) -> None:
        self._reference = current_context.require().own(value)

    def to_here(self, timeout: Timeout = -1) -> T:
        """Wait until the object has been made, and fetch it.

        Args:
            timeout: Seconds or a `timedelta`; -1 for the `rpc_timeout` option, 0 for no limit.

        Returns:
            A copy of the object. On the owner, the object itself.

        Raises:
            DistTimeoutError: The timeout passed.
            PeerFailedError: The owner has died or shut down.
            Exception: Whatever the function that was to make the object raised.
        """
        caller = self._reference.context.caller
        seconds = caller.seconds_for(timeout)
        if self.is_owner():
            return self._local(seconds)
        self._raise_if_never_made()
        value: T = caller.call_sync(self._reference.owner, _fetch, (self,), {}, seconds, True)
        return value

    def local_value(self) -> T:
        """Wait until the object has been made, and return the object itself.

        Raises:
            RuntimeError: This worker is not the owner.
        """
        if not self.is_owner():
            owner = self._reference.owner
            raise RuntimeError(f"local_value() is for the owner, {owner}; use to_here()")
        return self._local(math.inf)

    def owner(self) -> WorkerInfo:
        """Return the name and id of the worker that has the object."""
        return self._reference.owner.info

    def owner_name(self) -> str:
        """Return the name of the worker that has the object."""
        return self.owner().name

    def is_owner(self) -> bool:
        """Return whether this worker has the object."""
        return self._reference.entry is not None

    def confirmed_by_owner(self) -> bool:
        """Return whether the owner knows of this reference.

        That is false only on the worker that called `remote`, until the call has been answered.
        """
        made = self._reference.creation
        return self.is_owner() or made is None or (made.done() and made._error is None)

    def rpc_sync(self, timeout: Timeout = -1) -> Any:
        """Return a proxy whose methods run the object's on its owner, and return their results.

        Args:
            timeout: For each call through the proxy, as in `rpc.rpc_sync`.

        Example:
            >>> rpc.remote("worker1", str, ("abc",)).rpc_sync().upper()
            'ABC'
        """
        return _Proxy(self, self._reference.context.caller.call_sync, timeout)

    def rpc_async(self, timeout: Timeout = -1) -> Any:
        """Return a proxy whose methods start the object's on its owner, and return futures.

        Args:
            timeout: For each call through the proxy, as in `rpc.rpc_async`.
        """
        return _Proxy(self, self._reference.context.caller.call_async, timeout)

    def remote(self, timeout: Timeout = -1) -> Any:
        """Return a proxy whose methods start the object's on its owner, and return new RRefs.

        The first use of each method waits until the object has been made, and raises
        `AttributeError` if it has no such method.

        Args:
            timeout: For each call through the proxy, as in `rpc.remote`.
        """
        return _Proxy(self, self._reference.context.caller.call_remote, timeout, checks=True)

    def backward(self, dist_autograd_ctx_id: int = -1, retain_graph: bool = False) -> None:
        """Run a backward pass from the object, which is a scalar tensor, and wait for its end.

        Args:
            dist_autograd_ctx_id: The id that `autograd.context()` gave. Without one, the owner
                runs the tensor's own `backward`, which adds to the leaves' `grad`.
            retain_graph: For the tensor's own `backward`. A context always keeps its graph.

        Raises:
            RuntimeError: The object is not a scalar tensor that requires a gradient, the context
                has been left, or there is none and this worker is not the owner.

        Example:
            >>> weight = torch.ones(2, requires_grad=True)
            >>> with autograd.context() as context_id:
            ...     rpc.remote("worker1", torch.sum, (weight,)).backward(context_id)
            ...     autograd.get_gradients(context_id)[weight]
            tensor([1., 1.])
        """
        context, owner = self._reference.context, self._reference.owner
        if self.is_owner():
            _backward(self, dist_autograd_ctx_id, retain_graph)
            return
        if dist_autograd_ctx_id == -1:
            raise RuntimeError(f"backward() needs an autograd context's id, except on {owner}")
        self._raise_if_never_made()
        # The call is made inside the context, since this may be the first to reach the owner.
        token = current_scope.set(context.scopes.find(dist_autograd_ctx_id))
        try:
            args = (self, dist_autograd_ctx_id, retain_graph)
            context.caller.call_sync(owner, _backward, args, {}, context.caller.seconds_for(-1))
        finally:
            current_scope.reset(token)

    def __repr__(self) -> str:
        creator, number = self._reference.id
        return f"<RRef {creator}.{number} owned by {self.owner_name()!r}>"

    def __reduce__(self) -> NoReturn:
        problem = "an RRef can be pickled only as part of an RPC's arguments or result"
        raise also_as(RuntimeError, TypeError(problem))

    def __copy__(self) -> RRef[T]:
        return self

    def __deepcopy__(self, memo: object) -> RRef[T]:
        return self

    def _local(self, seconds: float) -> T:
        entry = self._reference.entry
        assert entry
        self._raise_if_never_made()
        if not entry.value._await(seconds):
            problem = f"{self!r} was not made within {seconds:g} s"
            raise DistTimeoutError(problem, [self.owner().id])
        if (failure := entry.value._error) is not None:
            raise exceptions.duplicate(failure)
        value: T = entry.value.value()
        return value

    def _raise_if_never_made(self) -> None:
        creation = self._reference.creation
        if creation and creation._error is not None:
            raise exceptions.duplicate(creation._error)


def public_rref(reference: Reference) -> RRef[Any]:
    rref: RRef[Any] = RRef.__new__(RRef)
    rref._reference = reference
    return rref


def reference_of(rref: RRef[Any]) -> Reference:
    return rref._reference


def _fetch(rref: RRef[Any]) -> DeferredResult:
    """Runs on the owner, for `to_here`."""
    assert rref._reference.entry
    return DeferredResult(rref._reference.entry.value)


def _invoke(rref: RRef[Any], method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs on the owner, for a proxy."""
    return run(getattr(rref.local_value(), method), args, kwargs)


def _backward(rref: RRef[Any], context_id: int, retain_graph: bool) -> None:
    """Runs on the owner, for `backward`."""
    root = rref.local_value()
    if not is_tensor(root):
        raise RuntimeError(f"backward() needs an RRef to a tensor, not to a {type(root).__name__}")
    if context_id == -1:
        root.backward(retain_graph=retain_graph)
    else:
        rref._reference.context.scopes.find(context_id).backward(root)


def _look_up(rref: RRef[Any], method: str, seconds: float = math.inf) -> None:
    """Runs on the owner. Raises what the object raises for a method that it does not have."""
    value = rref._local(seconds)
    if not hasattr(type(value), method):
        getattr(value, method)


def _require_method(rref: RRef[Any], method: str, seconds: float) -> None:
    reference = rref._reference
    if method in reference.methods:
        return
    if rref.is_owner():
        _look_up(rref, method, seconds)
    else:
        reference.context.caller.call_sync(reference.owner, _look_up, (rref, method), {}, seconds)
    reference.methods |= {method}


class _Proxy:
    """With `checks`, a missing method is refused at the call, and not left in its result."""

    def __init__(
        self, rref: RRef[Any], how: Callable[..., Any], timeout: Timeout, checks: bool = False
    ) -> None:
        self.__target = rref, how, rref._reference.context.caller.seconds_for(timeout), checks

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method == "_Proxy__target":
            raise AttributeError(method)
        rref, how, seconds, checks = self.__target

        def call(*args: Any, **kwargs: Any) -> Any:
            rref._raise_if_never_made()
            if checks:
                _require_method(rref, method, seconds)
            return how(rref._reference.owner, _invoke, (rref, method, args, kwargs), {}, seconds)

        return call
