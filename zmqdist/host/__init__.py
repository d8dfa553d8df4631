"""What zmqdist needs to know about this machine and this process.

machine.py      the host's identity, its cores and its caches
topology.py     its NUMA nodes, and where each rank should run
process.py      whether another process is alive
program.py      which program this process runs
variables.py    the environment variables that zmqdist reads
folder.py       the private folder that holds this user's sockets
descriptors.py  refuses new sockets when few file descriptors are left
lifetime.py     closes groups and stores at exit, and disables them in a forked child
threads.py      threads that work in exit handlers and under gevent
interrupts.py   postpones Ctrl-C, or sets its handler
shadowing.py    explains the error when a user's own `shm.py` hides our package
"""
