"""The small types and conversions that every other package uses.

arrays.py   views any array or CPU tensor as a numpy array
futures.py  `Future`, a result that another thread will supply
units.py    reads sizes, timeouts and counts as people write them
"""
