"""The ways in which bytes get from one rank to another.

tuning.py     picks the transport by size, and holds every tuned size
shm.py        a group's shared memory, in which the engine moves payloads by itself
zmq.py        carries the payloads that the engine hands back because they are below the threshold
gloo/         carries payloads between hosts
reduce_op.py  the reductions, and how those two apply them
"""
