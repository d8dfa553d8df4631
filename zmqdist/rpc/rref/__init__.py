"""Remote references. They make their calls through the `Caller` protocol in context.py.

rref.py     the public `RRef`
context.py  this worker's references, and the control messages that keep their owners informed
table.py    the objects that this worker owns, and who holds a reference to each
"""
