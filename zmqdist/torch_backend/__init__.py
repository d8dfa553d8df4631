"""Makes `torch.distributed.init_process_group("zmqdist")` work.

group.py  the process group that torch calls, which hands each call to an engine
work.py   wraps our `Work` in torch's

torch calls `register` while it is being imported, in every program that uses this environment. So
this module imports nothing until then, loads the rest only when a group is made, and cannot fail.
"""


def register() -> None:
    try:
        import torch.distributed

        torch.distributed.Backend.register_backend(
            "zmqdist", _create, extended_api=True, devices=["cpu"]
        )
    except Exception:  # a torch without distributed, say; asking for the backend then says so
        return


def _create(options: object, backend_options: object) -> object:
    from zmqdist.torch_backend.group import Adapter

    return Adapter(options, backend_options)
