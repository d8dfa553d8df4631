"""The public functions on process groups. Each finds its group's engine and hands the call to it.

groups.py         the default group; making, finding and destroying groups
collectives.py    collectives on arrays
p2p.py            sends and receives of arrays
objects.py        both of those on Python objects
shared_arrays.py  arrays that all ranks map
"""
