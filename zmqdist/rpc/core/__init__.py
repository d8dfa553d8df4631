"""The lowest layer of RPC: parts that know neither the agent nor remote references.

options.py       the public `RpcBackendOptions`
workers.py       the workers of a job, and what this one knows about each
thread_pool.py   the threads that listen for messages and run handlers
reentry.py       RPC's one lock, and what a finalizer or a signal handler may do
future.py        the public `Future`, whose waits free a place in that pool
torch_future.py  the stand-in for it that `torch.futures.wait_all` gets
calls.py         the calls that are waiting for a reply, and their deadlines
control.py       how the parts of RPC send each other control messages
termination.py   finds out, for `shutdown`, that no call is under way anywhere
scope.py         autograd's contexts, as far as RPC knows of them
current.py       holds an object that exists only while RPC is running
"""
