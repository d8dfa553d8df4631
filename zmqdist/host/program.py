"""Which program this process runs."""

import os
import sys


def program_id() -> str:
    """Equal in processes whose `__main__` defines the same names."""
    main = getattr(sys.modules.get("__main__"), "__file__", None)
    return os.path.abspath(main) if main else repr(sys.orig_argv[1:])
