import os
import signal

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
