"""Shows a user what a job is doing.

trace.py  writes every rank's calls to one Chrome trace file
"""
