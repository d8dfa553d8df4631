"""What zmqdist needs to know about this machine and this process.

machine.py      the host's identity, its cores and its caches
process.py      whether another process is alive
program.py      which program this process runs
variables.py    the environment variables that zmqdist reads
folder.py       the private folder that holds this user's sockets
descriptors.py  refuses new sockets when few file descriptors are left
lifetime.py     closes groups and stores at exit, and disables them in a forked child
threads.py      threads and locks that work under signal handlers and gevent
shadowing.py    explains the error when a user's own `shm.py` hides our package
"""
