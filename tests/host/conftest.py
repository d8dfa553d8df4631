from tests.failures.conftest import box  # noqa: F401
