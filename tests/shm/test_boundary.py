"""What Python and the C extension expect of each other."""

import graphlib
import mmap
import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import zmqdist as dist
from shm.boundary import Checks, Hooks, Settings
from shm.core import Engine, Request
from tests.jobs import on_each_rank, options_for

SOURCE = Path(__file__).parents[2] / "shm/csrc"
USUAL = Settings(0, (0, 1), mailbox=64, slot=64)


class Recorder:
    def __init__(self):
        vars(self)["asked"] = []

    def __getattr__(self, name):
        self.asked.append(name)
        return print


def test_an_engine_looks_up_exactly_the_methods_of_the_protocols():
    hooks, checks = Recorder(), Recorder()
    Engine(mmap.mmap(-1, 2**16), USUAL, hooks, checks, Request).close()
    for given, protocol in ((hooks, Hooks), (checks, Checks)):
        assert sorted(given.asked) == sorted(name for name in vars(protocol) if name[0] != "_")
    with pytest.raises(AttributeError, match="carry"):
        Engine(mmap.mmap(-1, 2**16), USUAL, object(), checks, Request)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rank": 2}, "one of the group's"),
        ({"global_ranks": tuple(range(513))}, "512"),
        ({"mailbox": 33}, "multiples of 32"),
        ({"slot": 32}, "a slot must hold"),
        ({"slot": 2**62}, "1 TiB"),
        ({"slot": 2**20}, r"expected \d+ bytes"),
        ({"eager_ring": 300}, "powers of two"),
        ({"first_round": 2**32 - 2}, "before the counter wraps"),
    ],
)
def test_settings_that_cannot_work_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        Engine(mmap.mmap(-1, 2**16), USUAL._replace(**changes), mock.Mock(), mock.Mock(), Request)


@on_each_rank(3)
def test_collectives_work_across_the_wrap_of_the_round_counter(rank, size):
    for first_round in range(2**32 - 8, 2**32 - 2):
        options = options_for("segment")
        options._first_round = first_round
        group = dist.new_group(pg_options=options)
        for count in (5, 3000, 300):
            array = np.arange(count) * 10**rank
            dist.all_reduce(array, group=group)
            assert np.array_equal(array, 111 * np.arange(count))


@pytest.mark.parametrize("part_of", [lambda name: name, lambda name: name.partition("/")[0]])
def test_no_two_modules_or_folders_include_each_other(part_of):
    includes = graphlib.TopologicalSorter()
    for file in SOURCE.glob("*/*.[ch]"):
        own = part_of(f"{file.parent.name}/{file.stem}")
        includes.add(
            own, *{*map(part_of, re.findall(r'#include "(.*)\.h"', file.read_text()))} - {own}
        )
    assert len(list(includes.static_order())) >= 5
