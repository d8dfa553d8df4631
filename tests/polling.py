import time


def eventually(condition, seconds=30):
    """Wait until `condition()` returns something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.003)
    return outcome
