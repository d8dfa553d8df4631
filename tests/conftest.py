import compileall
import gc
import os
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

# Or each of the many processes that import numpy would have threads that spin for a while.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")

# A shell starts background jobs with Ctrl-C ignored, and every rank would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

JOB_VARIABLES = (
    "RANK",
    "WORLD_SIZE",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
)


def pytest_configure(config):
    """Under PYTHONDONTWRITEBYTECODE, each of the tests' many processes would compile the source."""
    if sys.dont_write_bytecode and not hasattr(config, "workerinput"):
        for package in ("shm", "zmqdist", "tests"):
            compileall.compile_dir(config.rootpath / package, quiet=2)


def pytest_collection_finish():
    gc.freeze()  # or each collection in a test walks all that has been imported


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    """No test inherits a job or a setting from the shell that runs it."""
    for name in list(os.environ):
        if name in JOB_VARIABLES or name.startswith("ZMQDIST_"):
            monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def rank_pool():
    from tests.jobs import RANK_POOL  # the packaging tests run where zmqdist is not installed

    yield RANK_POOL
    RANK_POOL.close()
