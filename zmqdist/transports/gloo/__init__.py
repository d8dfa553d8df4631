"""Between hosts, through torch's gloo. Only a group that spans hosts imports this package.

connection.py   gloo on numpy arrays of bytes
collectives.py  combines shared memory within each host with gloo between them
messages.py     sends and receives
"""
