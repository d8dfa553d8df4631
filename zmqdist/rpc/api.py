"""The public functions that start RPC, make calls, and stop it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from zmqdist.api import groups
from zmqdist.base.units import Timeout, to_seconds
from zmqdist.host.threads import refuse_if_patched
from zmqdist.rendezvous.init_method import resolve_init_method
from zmqdist.rpc.agent.agent import Agent, current_agent
from zmqdist.rpc.core import reentry, thread_pool
from zmqdist.rpc.core.future import Future
from zmqdist.rpc.core.options import RpcBackendOptions, check_backend
from zmqdist.rpc.core.workers import WorkerInfo, check_name
from zmqdist.rpc.rref.rref import RRef
from zmqdist.store.base import Store

T = TypeVar("T")
Worker = str | int | WorkerInfo
Args = Sequence[Any] | None
Kwargs = Mapping[str, Any] | None

_LEAST_START_SECONDS = 60.0
_FILE_SUFFIX = ".rpc"  # so that one file:// URL can serve a torch group too, whose format differs


def init_rpc(
    name: str,
    backend: object = None,
    rank: int = -1,
    world_size: int | None = None,
    rpc_backend_options: RpcBackendOptions | None = None,
) -> None:
    """Make this process a named worker, and wait until all the others have done the same.

    From then on it serves calls in background threads. Under `zmqdist run` or `launch`, a name is
    all that is needed.

    Args:
        name: 1 to 127 of the characters `A-Za-z0-9_:-`, different on every worker.
        backend: Ignored, if it is one of torch's RPC backends.
        rank: This worker's id; from the default group, the URL or `RANK` unless given.
        world_size: The number of workers; found in the same way unless given.
        rpc_backend_options: An `RpcBackendOptions`.

    Raises:
        RuntimeError: RPC is running already, or the name is not allowed or not unique.
        DistTimeoutError: A worker did not arrive within the RPC timeout, or 60 s if that is longer.

    Example:
        >>> rpc.init_rpc(f"worker{dist.get_rank()}")
        >>> rpc.rpc_sync("worker1", max, (3, 4))
        4
        >>> rpc.shutdown()
    """
    if current_agent.value:
        raise RuntimeError("RPC is already initialized; call shutdown() first")
    refuse_if_patched("RPC", "thread", "select")
    check_name(name)
    check_backend(backend)
    options = rpc_backend_options or RpcBackendOptions()
    if not isinstance(options, RpcBackendOptions):
        raise TypeError(
            f"rpc_backend_options must be RpcBackendOptions, not {type(options).__name__}"
        )
    options._check()

    size = -1 if world_size is None else world_size
    url: str | None = options.init_method
    store: Store | None = None
    if groups.is_initialized():
        rank = groups.get_rank() if rank == -1 else rank
        size = groups.get_world_size() if size == -1 else size
    if url is None or url.strip().lower() == "env://":
        if size == 1:
            rank = 0 if rank == -1 else rank
        elif groups.is_initialized():
            url, store = None, groups.default_store()
    seconds = max(to_seconds(options.rpc_timeout), _LEAST_START_SECONDS)
    params = resolve_init_method(url, store, rank, size, seconds, _FILE_SUFFIX)
    try:
        agent = Agent(name, params, options, seconds)
    finally:
        if store is None:
            params.store._release()
    agent.start()


def shutdown(graceful: bool = True, timeout: Timeout = 0) -> None:
    """Stop this worker. Every worker should call this before it ends.

    Args:
        graceful: First keep serving until every live worker has called `shutdown` and no call is
            under way anywhere. If false, stop at once and fail the open calls.
        timeout: Seconds or a `timedelta` for that wait; 0 for no limit.

    Raises:
        DistTimeoutError: The timeout passed. The worker has stopped all the same.
        RuntimeError: RPC is not running, or a handler asked for a graceful shutdown.
    """
    agent, seconds = current_agent.require(), to_seconds(timeout)
    if graceful:
        refuse_inside_a_call(agent)
    elif reentry.is_reentered():
        raise reentry.refusal()
    try:
        if graceful:
            agent.termination.wait(seconds)
    finally:
        agent.close()


def refuse_inside_a_call(agent: Agent) -> None:
    """Refuse to wait for all calls to end where one of them would be waiting for the caller."""
    if reentry.is_reentered() or agent.client.calls.depend_on_this_thread():
        raise reentry.refusal()
    if thread_pool.is_serving():
        raise RuntimeError("a handler cannot wait for all calls to end, since it is a call itself")


def rpc_sync(
    to: Worker,
    func: Callable[..., T],
    args: Args = None,
    kwargs: Kwargs = None,
    timeout: Timeout = -1,
) -> T:
    """Run a function on a worker, and wait for its result.

    Args:
        to: The worker's name, id or `WorkerInfo`. It may be this worker.
        func: The function to run there. A closure or a lambda travels by value.
        args: Its positional arguments, as a tuple. They are copied before this call returns.
        kwargs: Its keyword arguments.
        timeout: Seconds or a `timedelta`; -1 for the `rpc_timeout` option, 0 for no limit.

    Returns:
        A copy of what the function returned.

    Raises:
        Exception: Whatever the function raised, with the worker's traceback in its text.
        DistTimeoutError: The timeout passed. The function is not stopped.
        PeerFailedError: The worker has died or shut down.
        RuntimeError: RPC is not running.
        ValueError: There is no such worker. It is a `RuntimeError` too.

    Example:
        >>> rpc.rpc_sync("worker1", np.add, args=(np.arange(3), 10))
        array([10, 11, 12])
    """
    agent = current_agent.require()
    result: T = agent.client.call_sync(*_checked(agent, to, func, args, kwargs, timeout))
    return result


def rpc_async(
    to: Worker,
    func: Callable[..., T],
    args: Args = None,
    kwargs: Kwargs = None,
    timeout: Timeout = -1,
) -> Future[T]:
    """Start a function on a worker, and return at once with a future for its result.

    Args:
        to: The worker's name, id or `WorkerInfo`. It may be this worker.
        func: The function to run there. A closure or a lambda travels by value.
        args: Its positional arguments, as a tuple. They are copied before this call returns.
        kwargs: Its keyword arguments.
        timeout: Seconds or a `timedelta`; -1 for the `rpc_timeout` option, 0 for no limit.

    Returns:
        A `Future`, whose `wait` returns or raises what `rpc_sync` would.

    Raises:
        RuntimeError: RPC is not running.
        ValueError: There is no such worker. It is a `RuntimeError` too.

    Example:
        >>> future = rpc.rpc_async("worker1", pow, args=(2, 10))
        >>> future.wait()
        1024
    """
    agent = current_agent.require()
    return agent.client.call_async(*_checked(agent, to, func, args, kwargs, timeout))


def remote(
    to: Worker,
    func: Callable[..., T],
    args: Args = None,
    kwargs: Kwargs = None,
    timeout: Timeout = -1,
) -> RRef[T]:
    """Start a function on a worker, and leave its result there.

    Args:
        to: The worker's name, id or `WorkerInfo`. It may be this worker.
        func: The function to run there. A closure or a lambda travels by value.
        args: Its positional arguments, as a tuple. They are copied before this call returns.
        kwargs: Its keyword arguments.
        timeout: Seconds or a `timedelta`; -1 for the `rpc_timeout` option, 0 for no limit.

    Returns:
        An `RRef` to the result, at once. If the function raises, so does any use of the RRef.

    Raises:
        RuntimeError: RPC is not running.
        ValueError: There is no such worker. It is a `RuntimeError` too.

    Example:
        >>> zeros = rpc.remote("worker1", np.zeros, args=(2,))
        >>> zeros.to_here()
        array([0., 0.])
    """
    agent = current_agent.require()
    return agent.client.call_remote(*_checked(agent, to, func, args, kwargs, timeout))


def get_worker_info(worker_name: Worker | None = None) -> WorkerInfo:
    """Look up a worker's name and id.

    Args:
        worker_name: A worker's name or id; this worker if None.

    Returns:
        A `WorkerInfo`.

    Raises:
        RuntimeError: RPC is not running.
        ValueError: There is no such worker. It is a `RuntimeError` too.

    Example:
        >>> rpc.get_worker_info("worker1")
        WorkerInfo(name='worker1', id=1)
    """
    workers = current_agent.require().workers
    return (workers.me if worker_name is None else workers.find(worker_name)).info


def get_rpc_timeout() -> float:
    """Look up the timeout of the calls that give none.

    Returns:
        The `rpc_timeout` option, in seconds; 0 for no limit.

    Raises:
        RuntimeError: RPC is not running.

    Example:
        >>> rpc.get_rpc_timeout()
        60.0
    """
    seconds = current_agent.require().client.default_seconds
    return 0.0 if math.isinf(seconds) else seconds


def _set_rpc_timeout(timeout: Timeout) -> None:
    """Change the timeout of later calls that give none. Torch has no public name for this."""
    current_agent.require().client.default_seconds = to_seconds(timeout)


def is_available() -> bool:
    """Say whether this installation has RPC, as programs written for torch ask.

    Returns:
        True, always.
    """
    return True


def _checked(
    agent: Agent, to: Worker, func: Callable[..., Any], args: Args, kwargs: Kwargs, timeout: Timeout
) -> tuple[Any, Callable[..., Any], Sequence[Any], Mapping[str, Any], float]:
    if not callable(func):
        raise TypeError(f"func must be callable, not {type(func).__name__}")
    if args is not None and not isinstance(args, (tuple, list)):
        raise TypeError(f"args must be a tuple, not {type(args).__name__}; one argument is (x,)")
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"kwargs must be a dict, not {type(kwargs).__name__}")
    return agent.workers.find(to), func, args or (), kwargs or {}, agent.client.seconds_for(timeout)
