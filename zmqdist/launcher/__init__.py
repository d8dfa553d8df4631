"""Starts ranks as child processes, watches them, and ends them together.

In the launcher's process:

functions.py    the public `launch` and `spawn`
job.py          a set of ranks: their environment, signals, and what a failure does to the others
rank.py         one rank's process and pipes
output.py       tags the ranks' output and passes it on

In both processes:

task.py         a function with its arguments, pickled by the launcher and run by a rank
inheritance.py  the pickler for that, which passes on what `multiprocessing` would

In a rank's process:

bootstrap.py    the script that every rank starts with
"""
