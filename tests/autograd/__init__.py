WORKERS = 3  # even for tests that need fewer, so that only one set of workers imports torch
