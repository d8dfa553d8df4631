"""Helpers with the names that torch gives them.

store.py    barriers and exchanges of values through a store
logging.py  `get_logger`
"""
