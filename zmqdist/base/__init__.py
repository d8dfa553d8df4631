"""The small types and conversions that every other package uses.

arrays.py         views any array or CPU tensor as a numpy array
clock.py          the kernel's clocks, which test tools do not freeze
error_classes.py  lets an error be caught by a second class, such as the one that torch raises
futures.py        `Future`, a result that another thread will supply
tracers.py        finds out whether torch is recording a graph
units.py          reads sizes, timeouts and counts as people write them
"""
