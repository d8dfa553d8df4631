from pathlib import Path

from zmqdist.base.units import KIB


def memory(field, file="status"):
    """The bytes in one field of this process's file in /proc."""
    lines = Path("/proc/self", file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) * KIB
