"""Socket wrappers that prevent dropped replies and hangs on close. Nothing else imports zmq.

endpoint.py    parses `tcp://` and `ipc://` addresses, and guards an ipc path while it is in use
sockets.py     makes sockets, and sends and receives the frames of one message
waiter.py      waits for descriptors, and stays awake while messages come in quick succession
listener.py    binds a socket, and releases its address whatever children have been forked
channels.py    `Router` and `Dealer`: a server's socket, and a client's that does not wait
reactor.py     lets many threads share one router and several dealers, for RPC and the pool
req_client.py  blocking requests over REQ sockets, for stores and `rpc_sync`
"""
