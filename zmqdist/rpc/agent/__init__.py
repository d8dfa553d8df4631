"""One worker's end of RPC, built from `core` and `rref`.

agent.py         makes the parts, connects them, and closes them
client.py        sends calls and takes in their replies
server.py        runs the calls that come in, and replies
messages.py      turns a call or a reply into frames, and back
housekeeping.py  what is done by the clock: timeouts, dropped references, dead workers
"""
