"""Tests whose body runs once in each of several processes."""

from zmqdist.testing.case import MultiProcessTestCase

__all__ = ["MultiProcessTestCase"]
