"""Seeded runs of random requests, with a dict as the oracle."""

import random
import re
from collections import defaultdict

import pytest

import zmqdist as dist

KEYS = ["a", "b", "a/b", "ü", "n"]
VALUES = [b"", b"0", b"17", b"-3", b"x", b"\x00\xff"]


class Model:
    def __init__(self):
        self.values, self.queues = {}, defaultdict(list)

    def set(self, key, value):
        self.values[key] = value

    def multi_set(self, keys, values):
        self.values.update(zip(keys, values, strict=True))

    def get(self, key):
        return self.values[key]

    def multi_get(self, keys):
        return [self.values[key] for key in keys]

    def append(self, key, value):
        self.values[key] = self.values.get(key, b"") + value

    def add(self, key, amount):
        if not re.fullmatch(rb"-?\d+", self.values.get(key, b"0")):
            raise dist.DistStoreError
        total = int(self.values.get(key, 0)) + amount
        self.values[key] = str(total).encode()
        return total

    def compare_set(self, key, expected, desired):
        if key not in self.values and expected:
            return expected
        if key not in self.values or self.values[key] == expected:
            self.values[key] = desired
        return self.values[key]

    def check(self, keys):
        return set(keys) <= set(self.values)

    def delete_key(self, key):
        return self.values.pop(key, None) is not None

    def num_keys(self):
        return len(self.values)

    def queue_push(self, key, value):
        self.queues[key].append(value)

    def queue_pop(self, key, block):
        if not self.queues[key]:
            raise dist.QueueEmptyError
        return self.queues[key].pop(0)

    def queue_len(self, key):
        return len(self.queues[key])


def outcome(target, method, arguments):
    try:
        return getattr(target, method)(*arguments)
    except dist.DistStoreError as error:
        return type(error)


@pytest.mark.parametrize("seed", range(2))
def test_a_store_behaves_like_a_dict(pair, seed, request):
    rng, model = random.Random(seed), Model()
    apart = "torch" not in request.node.name  # torch's own methods mix queues with values
    for step in range(600):
        key, keys, values = rng.choice(KEYS), rng.choices(KEYS, k=2), rng.choices(VALUES, k=2)
        queue = key if apart else f"queue-{key}"
        calls = [
            ("set", key, values[0]),
            ("multi_set", keys, values),
            ("append", key, values[0]),
            ("add", key, rng.randint(-99, 99)),
            ("compare_set", key, *values),
            ("check", keys),
            *[("delete_key", key)] * 3,
            ("num_keys",),
            ("queue_push", queue, values[0]),
            ("queue_pop", queue, False),
            ("queue_len", queue),
        ]
        if model.check([key, *keys]):
            calls += [("get", key), ("multi_get", keys)] * 2
        method, *arguments = rng.choice(calls)
        expected = outcome(model, method, arguments)
        assert outcome(rng.choice(pair), method, arguments) == expected, (step, method, arguments)
    for store in pair:
        assert {key: store.get(key) for key in store.list_keys()} == model.values
