"""Starts ranks as child processes, watches them, and ends them together."""
