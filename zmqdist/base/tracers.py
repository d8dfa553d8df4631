"""torch's tracers record only torch's operators, so their graphs would leave out a call of ours."""

import sys


def active_tracer() -> str | None:
    """The name of the tracer that is recording this thread's operators, if one is."""
    torch = sys.modules.get("torch")
    if torch and torch.jit.is_tracing():
        return "torch.jit.trace"
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    # Another thread may still be importing the module.
    get_mode = getattr(proxies, "get_proxy_mode", None)
    return "make_fx" if get_mode and get_mode() else None


def untraceable(tracer: str, call: str, cure: str) -> RuntimeError:
    return RuntimeError(
        f"{tracer} cannot record {call}, so the traced function would give wrong results; {cure}"
    )
