"""Makes `torch.distributed.init_process_group("zmqdist")` work.

backend.py        the methods that torch calls on a backend, which hand each call to an engine
reductions.py     the reductions that the engine lacks: sparse sums, and averages of integers
buffers.py        puts DDP's and FSDP's buffers in shared memory
work.py           wraps our `Work` in torch's
futures.py        keeps the collectives of a torch future's callbacks in order
group.py          the process group that programs get, which passes each call to the backend
dispatch_mode.py  connects torch's dispatcher to the backend in torch 2.13
gloo_switch.py    gives the backend to programs that ask for gloo

torch calls `register` while it is being imported, in every program that uses this environment. So
this module imports nothing until then, and loads the backend only when a group is made. It can fail
only if `ZMQDIST_REPLACE_GLOO` is set.
"""

import os
from typing import Any


class _Plugins(dict[str, Any]):
    """torch's table of backend plugins, in which ours can be looked up but is not among the `keys`.

    torch 2.13 gives a "cpu:gloo" group its default backend, and so its name, only if there are no
    keys. That is its only use of them. The table is private, but zmqdist/private/torch.py must not
    be imported by every program that imports torch.
    """

    def keys(self) -> Any:
        return {name: None for name in self if name != "ZMQDIST"}.keys()


def register() -> None:
    try:
        import torch.distributed

        torch.distributed.Backend.register_backend(
            "zmqdist", _create, extended_api=True, devices=["cpu"]
        )
        from zmqdist import errors

        errors.derive_from_namesakes(torch.distributed)
        if torch.__version__ < "2.14":
            backends = torch.distributed.Backend
            backends._plugins = _Plugins(backends._plugins)
    except Exception:  # a torch without distributed, say; asking for the backend then says so
        pass
    if os.environ.get("ZMQDIST_REPLACE_GLOO"):
        from zmqdist.host.variables import replace_gloo_variable

        if replace_gloo_variable():
            from zmqdist.torch_backend import gloo_switch

            gloo_switch.install()


def _create(options: object, backend_options: object) -> object:
    from zmqdist.torch_backend.group import create

    return create(options, backend_options)
