"""Key-value stores that processes share.

A public method builds a `Request`. Each kind of store gets that request to a `Table` in its own
way, and the table carries it out.

base.py        `Store`, with the public methods
protocol.py    requests and replies, and their encoding
table.py       the contents, and what each request does to them
barrier.py     who is waiting at a barrier
hash.py        `HashStore`, whose table is in this process
file.py        `FileStore`, whose users each replay a log of requests from a file
client.py      `ZmqStore` and `TCPStore`, whose table is in a server
connection.py  a client's connection to that server
server.py      the server's thread
pending.py     the requests that the server holds until a key changes
prefix.py      `PrefixStore`, a view of another store
foreign.py     translates requests into calls on one of torch's stores
"""
