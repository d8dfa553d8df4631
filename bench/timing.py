import time


def per_call(call, repeats, warm_up=1):
    for _ in range(warm_up):
        call()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def in_turns(measures, rounds):
    """Each measure's samples. They take turns, after one round that warms them up."""
    turns = [[measure() for measure in measures.values()] for _ in range(1 + rounds)][1:]
    return dict(zip(measures, map(list, zip(*turns, strict=True)), strict=True))


def replay(samples):
    """Measures for `race`, from samples that were taken inside one job."""
    return {name: values.pop for name, values in samples.items()}
