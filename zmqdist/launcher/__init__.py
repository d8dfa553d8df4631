"""Starts ranks as child processes, watches them, and ends them together.

In the launcher's process:

functions.py    the public `start`, `launch` and `spawn`
ranks.py        the public `Ranks`, which `start` returns
job.py          a set of ranks: their environment, signals, and what a failure does to the others
rank.py         one rank's process and pipes
environment.py  the variables that share out the cores
lifelines.py    sockets that end the ranks if the launcher is killed
output.py       tags the ranks' output and passes it on
terminal.py     gives a rank a terminal when the launcher has one
stacks.py       finds out where the ranks are, at Ctrl-C or when a test hangs

In both processes:

task.py         a function with its arguments, on its way to the ranks
inheritance.py  passes on what `multiprocessing` would: locks, queues and shared tensors
settings.py     passes on logging, warning filters and libraries' process-wide settings
logging_settings.py  the part of those that concerns logging

In a rank's process:

bootstrap.py    the script that every rank starts with
worker.py       runs the tasks that the launcher sends
recovery.py     brings a rank's groups back into step after a task has failed
"""
