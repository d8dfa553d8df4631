"""Starting, calling and stopping."""

from __future__ import annotations

import select
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from zmqdist.api import groups
from zmqdist.base.units import Timeout, to_seconds
from zmqdist.host.threads import threads_are_green
from zmqdist.rendezvous.init_method import resolve_init_method
from zmqdist.rpc import crew, current
from zmqdist.rpc.agent import Agent
from zmqdist.rpc.future import Future
from zmqdist.rpc.options import RpcBackendOptions, check_backend
from zmqdist.rpc.rref import RRef
from zmqdist.rpc.workers import WorkerInfo, check_name
from zmqdist.store.base import Store

T = TypeVar("T")
Worker = str | int | WorkerInfo
Args = Sequence[Any] | None
Kwargs = Mapping[str, Any] | None

_LEAST_START_SECONDS = 60.0


def init_rpc(
    name: str,
    backend: object = None,
    rank: int = -1,
    world_size: int | None = None,
    rpc_backend_options: RpcBackendOptions | None = None,
) -> None:
    """Become the worker called `name`, and wait for the others.

    The rank and size come from the arguments, else the default group, else the URL or the
    environment: under `zmqdist run`, a name is all that is needed.
    """
    if current.agent:
        raise RuntimeError("RPC is already initialized; call shutdown() first")
    if threads_are_green() or not hasattr(select, "epoll"):
        raise RuntimeError(
            "RPC needs real threads and epoll; call gevent's patch_all(thread=False, select=False)"
        )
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
    params = resolve_init_method(url, store, rank, size, seconds)
    try:
        current.agent = Agent(name, params, options, seconds)
    finally:
        if store is None:
            params.store._release()
    current.agent.crew.start()


def shutdown(graceful: bool = True, timeout: Timeout = 0) -> None:
    """Stop this worker. If `graceful`, first keep serving until every worker has called this and
    no call is under way anywhere. Workers that have died are not waited for."""
    agent, seconds = current.require(), to_seconds(timeout)
    agent.refuse_if_nested()
    if graceful:
        refuse_in_handler()
    try:
        if graceful:
            agent.quiet.wait(seconds)
    finally:
        agent.close()
        if current.agent is agent:  # a forked child's, or one that another thread is closing
            current.agent = None


def refuse_in_handler() -> None:
    if crew.is_serving():
        raise RuntimeError(
            "a handler cannot wait for the job to be quiet, since it is a call itself"
        )


def rpc_sync(
    to: Worker,
    func: Callable[..., T],
    args: Args = None,
    kwargs: Kwargs = None,
    timeout: Timeout = -1,
) -> T:
    """Run `func(*args, **kwargs)` on a worker, and return its result or raise its exception::

        rpc.rpc_sync("worker1", np.add, args=(a, b))

    A `timeout` of -1 is the agent's default, and 0 is no limit.
    """
    agent = current.require()
    result: T = agent.call_blocking(*_checked(agent, to, func, args, kwargs, timeout))
    return result


def rpc_async(
    to: Worker,
    func: Callable[..., T],
    args: Args = None,
    kwargs: Kwargs = None,
    timeout: Timeout = -1,
) -> Future[T]:
    """The same, returning a future. The arguments have been copied by the time it returns."""
    agent = current.require()
    return agent.call(*_checked(agent, to, func, args, kwargs, timeout))


def remote(
    to: Worker,
    func: Callable[..., T],
    args: Args = None,
    kwargs: Kwargs = None,
    timeout: Timeout = -1,
) -> RRef[T]:
    """The same, leaving the result on that worker and returning a reference to it at once."""
    agent = current.require()
    return agent.create(*_checked(agent, to, func, args, kwargs, timeout))


def get_worker_info(worker_name: Worker | None = None) -> WorkerInfo:
    """That worker's name and id, or this one's."""
    roster = current.require().roster
    return (roster.me if worker_name is None else roster.find(worker_name)).info


def _checked(
    agent: Agent, to: Worker, func: Callable[..., Any], args: Args, kwargs: Kwargs, timeout: Timeout
) -> tuple[Any, Callable[..., Any], Sequence[Any], Mapping[str, Any], float]:
    if not callable(func):
        raise TypeError(f"func must be callable, not {type(func).__name__}")
    if args is not None and not isinstance(args, (tuple, list)):
        raise TypeError(f"args must be a tuple, not {type(args).__name__}; one argument is (x,)")
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"kwargs must be a dict, not {type(kwargs).__name__}")
    return agent.roster.find(to), func, args or (), kwargs or {}, agent.seconds_for(timeout)
