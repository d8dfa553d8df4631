"""Which program this process runs."""

import os
import sys
import traceback

from zmqdist.base.units import as_ascii


def program_id() -> str:
    """Equal in processes whose `__main__` defines the same names."""
    main = getattr(sys.modules.get("__main__"), "__file__", None)
    return as_ascii(os.path.abspath(main) if main else repr(sys.orig_argv[1:]))


def refuse_if_imported_by_multiprocessing() -> None:
    """Its children run the script again. Each would start processes, which may start children."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == "__mp_main__" and frame.f_code.co_name == "<module>":
            raise RuntimeError(
                "a child of multiprocessing is importing this script, which starts processes as it "
                'is imported. Put that code under `if __name__ == "__main__":`, or use '
                'multiprocessing.get_context("fork")'
            )
