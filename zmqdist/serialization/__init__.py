"""Turns objects and code into bytes, for object collectives, RPC, the launcher and the pool.

None of it imports numpy unless it meets an array, so a launcher starts without waiting for that.

pickling.py      `pack` and `unpack`, which keep large arrays out of the pickle stream
frame.py         how a pickle and its arrays are laid out while they travel
arrays.py        how numpy arrays and torch tensors are pickled
definitions.py   decides whether a function or class travels by name, by identity or as a copy
functions.py     how a function is copied
classes.py       how a class is copied, with enums.py for an enum's members
hints.py         how type aliases and parameters are copied
exceptions.py    carries an exception to another process
shared_objects.py  puts an object's arrays in shared memory, for `share`

For processes that stay and run a program's functions, whose globals then last:

sent_globals.py  the program's record of what they have
plan.py          finds what one task needs
changes.py       compares values with their copies, and makes new ones
delivery.py      pickles those
copies.py        the entries of the record
values.py        which values can change, and which have an identity
snapshots.py     a quick check for changes in a class
caches.py        what `cached_property` and `lru_cache` do to a fingerprint
holders.py       finds an argument, or a tensor's array, among the globals
kept_globals.py  the processes' side of all that
held_code.py     which of the program's code a rank's tasks have kept
imported.py      objects that a process has from its own import too
lasting.py       the picklers for tasks and for globals, which also take the fingerprints
views.py         arrays that share memory with another array, or with a file
regions.py       shared memory whose arrays travel by reference
modules.py       lets them import what the program has, and reload what it has reloaded
patches.py       the same for IPython's `%autoreload`
"""
