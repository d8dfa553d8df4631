"""Turns Python objects into bytes, for object collectives, RPC and the launcher.

pickling.py  `pack` and `unpack`, which keep large arrays out of the pickle stream
arrays.py    how numpy arrays and torch tensors are pickled
closures.py  how functions and classes without an importable name are pickled
manifest.py  the header that goes ahead of an object's arrays between ranks
"""
