"""How the ranks of a new group, or the workers of an RPC job, find each other through a store.

init_method.py     turns a URL or the environment into a store, a rank and a world size
environment.py     reads the variables of mpiexec and SLURM
protocol.py        has the ranks announce themselves, compare settings and report failures
log.py             the log on a store through which they do that
launcher_store.py  the store that our launcher hosts for its ranks
"""
