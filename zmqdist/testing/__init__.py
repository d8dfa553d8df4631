"""Tests whose body runs once in each of several processes.

case.py     `MultiProcessTestCase`, which starts the ranks and reports their results
inside.py   finds the test's class in a rank, and runs one method
compare.py  the comparison behind `assertEqual`
"""

from zmqdist.testing.case import MultiProcessTestCase

__all__ = ["MultiProcessTestCase"]
