"""What zmqdist uses of other projects' private parts, and why. tests/private pins each use.

cpython.py   the standard library
torch.py     torch's dispatcher, process groups, futures and autograd
pybind11.py  lets a Python object pass for one of torch's C++ objects

Nothing here falls back: if the other project drops a name, its use raises.
"""
