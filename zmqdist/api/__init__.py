"""The public functions on process groups. Each finds its group's engine and hands the call to it.

groups.py         the default group; forming it, destroying groups, and asking about them
subgroups.py      forming groups of some of the ranks
collectives.py    the collectives that move arrays
reductions.py     the collectives that combine arrays
entries.py        lets their usual calls go straight to the engine, from C
compiled.py       records them for `torch.compile`
synchronization.py  `Counter` and `Lock`
p2p.py            sends and receives of arrays, and `probe`
waiting.py        waiting for several asynchronous calls
values.py         collectives and messages on Python objects, which return their results
combining.py      what a reduce op means for Python objects
objects.py        torch's forms of those, which fill lists
shared_arrays.py  arrays in shared memory: one for all ranks, or one of a rank's own
backends.py       what programs written for torch ask about backends and launchers
debugging.py      `breakpoint`
"""
