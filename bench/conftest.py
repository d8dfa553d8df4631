import statistics

import pytest

from bench.contenders import Contender


class Clock:
    """pytest-benchmark's timer. It advances by what the ranks measured, not by the time to ask."""

    now = 0.0
    __name__ = "measured in the ranks"

    def __call__(self):
        return self.now


CLOCK = Clock()


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.benchmark(timer=CLOCK, group=item.module.__name__))
        item.add_marker(pytest.mark.timeout(900))
        item.add_marker(pytest.mark.filterwarnings("default"))


@pytest.fixture
def race(benchmark):
    """Measures zmqdist and its peers in turns, and records each one's median for the report."""

    def run(table, row, measures, *, unit="s", rounds=9, **facts):
        samples = {name: [] for name in measures}

        def peers():
            for name, measure in measures.items():
                if name != "zmqdist":
                    samples[name].append(measure())

        def ours():
            samples["zmqdist"].append(measures["zmqdist"]())
            CLOCK.now += abs(samples["zmqdist"][-1]) or 1e-12

        benchmark.pedantic(ours, setup=peers, rounds=rounds)
        medians = {name: statistics.median(values) for name, values in samples.items()}
        benchmark.extra_info.update(table=table, row=row, unit=unit, medians=medians, **facts)
        return medians

    return run


@pytest.fixture(scope="module")
def contender():
    started = {}

    def get(name, ranks):
        if (name, ranks) not in started:
            started[name, ranks] = Contender(name, ranks)
        return started[name, ranks]

    yield get
    for each in started.values():
        each.close()
