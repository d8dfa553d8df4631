"""A process group: the Python around one native engine, which runs the group's calls.

group.py             the public `ProcessGroup`
member.py            `Member`, the group as the other packages of zmqdist use it
options.py           its settings
segments.py          sizes and shares a new group's segment
bootstrap.py         forms a group through a store
communicator.py      owns the engine and answers its hooks
single_host.py       the communicator for ranks that share memory
hierarchical.py      the communicator for ranks on several hosts
checks.py            converts unusual arguments, and says what is wrong with the others
failure_detector.py  decides that a wait has failed, and which rank is the cause
mismatch.py          says who passed what when the ranks' calls differ
overlap.py           refuses a call that writes to shared memory which another rank passes too
callbacks.py         keeps the collectives that callbacks start in one order on all ranks
work.py              what an asynchronous call returns
object_exchange.py   collectives on pickled objects
object_messages.py   sends and receives of pickled objects
"""
