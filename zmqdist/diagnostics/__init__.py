"""Shows a user what a job is doing.

trace.py     writes every rank's calls to one Chrome trace file
stalls.py    warns when all the ranks have been waiting for each other for long
places.py    finds the user's own file and line in a stack
debugger.py  runs pdb in any rank
"""
