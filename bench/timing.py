import time


def per_call(call, repeats, warm_up=1):
    for _ in range(warm_up):
        call()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats
