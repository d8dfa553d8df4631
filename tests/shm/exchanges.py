"""Exchanges on one segment, with a thread for each rank."""

from concurrent.futures import ThreadPoolExecutor

import shm


class Hooks:
    def __init__(self, timeout=30):
        self.timeout = timeout

    def check(self, waited):
        if waited > self.timeout:
            raise TimeoutError(self.exchange.missing())
        return self.timeout

    def explain(self, arguments):
        return LookupError(self.exchange.swap(repr(arguments[-1]).encode()))


def exchanges(size, mailbox=1024, slot=4096, timeout=30, **settings):
    """Their ranks are called 10, 11 and so on."""
    with shm.Segment.create(shm.board_bytes(size, mailbox, slot)) as segment:
        made, names = [], tuple(range(10, 10 + size))
        for rank in range(size):
            hooks = Hooks(timeout)
            hooks.exchange = shm.Exchange(
                segment.map(), rank, names, hooks, mailbox, slot, **settings
            )
            made.append(hooks.exchange)
        return made


def on_threads(members, function):
    """`function(exchange, rank)` for each, at once."""
    with ThreadPoolExecutor(len(members)) as pool:
        return list(pool.map(function, members, range(len(members))))
