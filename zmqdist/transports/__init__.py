"""How bytes get from one rank to another, and the table that picks the way.

The mailbox and segment transports are one loop in `shm`, on two parts of the group's memory.
The zmq transport takes over the same plan when that loop hands it back.
"""
